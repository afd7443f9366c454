"""The route `POST /v1/leases`, which renews the leases of refs."""

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, TensordError, to_problem
from tensord.spec.wire import json_text
from tensord_service.api.codecs.fields import checked_text, get_field
from tensord_service.api.codecs.responses import JSON_CONTENT_TYPE, json_body
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import Reply

MAX_BODY = 1 << 20


class LeasesRoute:
    """The reply lists the refs that cannot be renewed and is still a success, so that one does not fail the rest."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        await exchange.reply(await exchange.run_task(_renew, wire.JSON, max_size=MAX_BODY))


def _renew(context: RequestContext, body: memoryview) -> Reply:
    leases = context.tenant_state.leases
    document = json_text.parse_object(body)
    if document.keys() != {"refs"}:
        raise InvalidArgumentError('the body should be {"refs": [REF, ...]}')
    gone = {}
    for ref in [checked_text("a ref", ref) for ref in get_field(document, "refs", list)]:
        try:
            tensor_registry.leased(context, ref)
        except TensordError as error:
            context.ticket.raise_if_cancelled()
            gone[ref] = to_problem(error)
    return Reply(json_body({"expires_in": leases.seconds, "gone": gone}), [JSON_CONTENT_TYPE])
