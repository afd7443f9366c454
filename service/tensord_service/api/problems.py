"""Every error leaves as an RFC 9457 problem document."""

import json
from collections.abc import Mapping

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from tensord.spec import errors, wire

CODE = "tensord.code"  # in an ASGI scope, of the error that it was answered with


def install(app: FastAPI) -> None:
    # Starlette raises what only `Exception` matches again after the reply, so that the server logs it.
    for kind in (errors.TensordError, HTTPException, MemoryError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, raised: Exception) -> Response:
    headers = None
    error: errors.TensordError
    match raised:
        case errors.TensordError():
            error = raised
        case HTTPException(status_code=405):
            headers = raised.headers
            error = errors.MethodNotAllowedError(f"{errors.show(request.scope['path'])} does not take {request.method}")
        case HTTPException(status_code=404):
            error = errors.NotFoundError(f"there is no route {errors.show(request.scope['path'])}; see /docs")
        case MemoryError():
            error = errors.OutOfMemoryError("the service has no memory for this request now; try again, or send less")
        case ClientDisconnect():
            error = errors.MalformedDataError("the connection closed before the body's end")
        case _:
            error = errors.ServiceError("the service failed on this request; its log has the cause")
    return response(request.scope, error, headers)


def response(scope: Scope, error: errors.TensordError, given: Mapping[str, str] | None = None) -> Response:
    headers, scope[CODE] = dict(given or {}), error.code
    if error.retry_after is not None:
        headers["retry-after"] = str(error.retry_after)
    if isinstance(error, errors.UnauthorizedError):
        headers["www-authenticate"] = "Bearer"
    return Response(json.dumps(errors.to_problem(error)), error.status, headers, wire.PROBLEM)
