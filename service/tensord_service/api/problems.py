"""Turn errors into replies: RFC 9457 problem documents, or under `/v2` the Open Inference Protocol's format."""

import json

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from tensord.spec import errors, wire
from tensord_service import descriptors
from tensord_service.dispatch.tracebacks import clear_tracebacks

CODE = "tensord.code"  # the ASGI scope's key for the code of the error in its reply
EXPECTED = (errors.TensordError, HTTPException, MemoryError, ClientDisconnect)  # any other error is logged


def install(app: FastAPI) -> None:
    # After the reply, Starlette re-raises an error that only `Exception` matches. Our middleware then logs it.
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, raised: Exception) -> Response:
    return response(request.scope, raised)


def response(scope: Scope, raised: Exception) -> Response:
    error, headers = _as_error(scope, raised), dict(getattr(raised, "headers", None) or {})
    scope[CODE] = error.code
    if isinstance(raised, EXPECTED):
        clear_tracebacks(raised)  # the traceback's frames would keep the request's body alive
    if error.retry_after is not None:
        headers["retry-after"] = str(error.retry_after)
    if isinstance(error, errors.UnauthorizedError):
        headers["www-authenticate"] = "Bearer"
    body, media = document(scope["path"], error)
    return Response(body, error.status, headers, media)


def document(path: str, error: errors.TensordError) -> tuple[bytes, str]:
    """Return the body and the media type of the reply for an error on this path."""
    if f"{path}/".startswith("/v2/"):
        return json.dumps({"error": error.detail}).encode(), wire.JSON
    return json.dumps(errors.to_problem(error)).encode(), wire.PROBLEM


def _as_error(scope: Scope, raised: Exception) -> errors.TensordError:
    match raised:
        case errors.TensordError():
            return raised
        case HTTPException(status_code=405):
            return errors.MethodNotAllowedError(f"{errors.show(scope['path'])} does not take {scope['method']}")
        case HTTPException(status_code=404):
            return errors.NotFoundError(f"there is no route {errors.show(scope['path'])}; see /docs")
        case MemoryError():
            return errors.OutOfMemoryError("the service has no memory for this request now; try again, or send less")
        case ClientDisconnect():
            return errors.MalformedDataError("the connection closed before the body's end")
        case _ if descriptors.ran_out(raised):
            return descriptors.shortage()
    return errors.ServiceError("the service failed on this request; its log has the cause")
