"""`POST /v1/leases`."""

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, NotFoundError, to_problem
from tensord.spec.wire import json_text
from tensord_service.api.codecs.inputs import text
from tensord_service.api.codecs.programs import field
from tensord_service.api.routes.resources import JSON, json_body
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import Reply

MAX_BODY = 1 << 20


class RenewingRoute:
    """One ref that is gone must not cost the others their renewal, so the reply lists it and is still a success."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        await exchange.reply(await exchange.perform(_renew, wire.JSON, most=MAX_BODY))


def _renew(context: RequestContext, body: memoryview) -> Reply:
    leases = context.tenant_state.leases
    document = json_text.parse_object(body)
    if document.keys() != {"refs"}:
        raise InvalidArgumentError('the body should be {"refs": [REF, ...]}')
    gone = {}
    for ref in [text("a ref", ref) for ref in field(document, "refs", list)]:
        try:
            leases.get(ref)
        except NotFoundError as error:
            gone[ref] = to_problem(error)
    return Reply(json_body({"expires_in": leases.seconds, "gone": gone}), [JSON])
