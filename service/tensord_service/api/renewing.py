"""`POST /v1/leases`."""

import json
from functools import partial

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, NotFoundError, to_problem
from tensord.spec.wire import json_text
from tensord.spec.wire.raw import Body
from tensord_service.api.bodies import EXCHANGE, Exchange
from tensord_service.api.inputs import text
from tensord_service.api.programs import field
from tensord_service.state.leases import Leases

MAX_BODY = 1 << 20


class RenewingRoute:
    """One ref that is gone must not cost the others their renewal, so the reply lists it and is still a success."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        body = await exchange.receive(given=wire.JSON, most=MAX_BODY)
        reply = await exchange.perform(partial(_renew, exchange.context.tenant.leases), body)
        await exchange.reply(Body.of([reply]), [(b"content-type", wire.JSON.encode())])


def _renew(leases: Leases, body: memoryview) -> bytes:
    document = json_text.parse_object(body)
    if document.keys() != {"refs"}:
        raise InvalidArgumentError('the body should be {"refs": [REF, ...]}')
    gone = {}
    for ref in [text("a ref", ref) for ref in field(document, "refs", list)]:
        try:
            leases.get(ref)
        except NotFoundError as error:
            gone[ref] = to_problem(error)
    return json.dumps({"expires_in": leases.seconds, "gone": gone}).encode()
