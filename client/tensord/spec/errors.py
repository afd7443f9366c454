"""One tree of errors for both ends. The service sends one as a problem document, and the client raises it again."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar, Self


class TensordError(Exception):
    """Any error from tensord. `code` is stable; `status` is the HTTP status that goes with it."""

    code = "error"
    status = 500
    _by_code: ClassVar[dict[str, type["TensordError"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._by_code.setdefault(cls.code, cls)

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class MalformedDataError(TensordError, ValueError):
    """A body or a file is not what its format demands."""

    code, status = "malformed_data", 400


class InvalidArgumentError(TensordError, ValueError):
    """An argument is missing, unknown, or has a value that the op cannot take."""

    code, status = "invalid_argument", 422


class OutOfRangeError(InvalidArgumentError, IndexError):
    """A dim or an index lies outside its tensor."""

    code = "out_of_range"


class DTypeError(InvalidArgumentError, TypeError):
    """A dtype is unknown, or the op makes no sense for it."""

    code = "unsupported_dtype"


class DeviceError(InvalidArgumentError):
    """A device is not there, or the operands lie on different ones."""

    code = "device_unavailable"


class MissingKernelError(TensordError, NotImplementedError):
    """The op has no kernel for the device."""

    code, status = "missing_kernel", 422


class NotFoundError(TensordError, LookupError):
    """There is no such op or route."""

    code, status = "not_found", 404


class MethodNotAllowedError(TensordError):
    """The route does not take this HTTP method."""

    code, status = "method_not_allowed", 405


class NotAcceptableError(TensordError):
    """The result cannot be written in the format that was asked for."""

    code, status = "not_acceptable", 406


class TooLargeError(TensordError):
    """The input is past a stated limit."""

    code, status = "too_large", 413


class UnsupportedMediaTypeError(TensordError):
    """The body's format is not one that the service reads."""

    code, status = "unsupported_media_type", 415


class ServiceError(TensordError):
    """The service failed, or something else answered in its place."""

    code, status = "internal_error", 500


class OutOfMemoryError(ServiceError):
    """The device has no room for this request now."""

    code, status = "out_of_memory", 503


class ConnectionFailedError(TensordError, ConnectionError):
    """The service could not be reached, or the connection broke or timed out."""

    code, status = "connection_failed", 503


class StartupError(TensordError):
    """A service could not start here: an extra is missing, a setting is wrong, or the port is taken."""

    code = "startup_failed"


class naming:
    """Open the message of any error raised in the block with its subject: an op, an argument or a file."""

    def __init__(self, subject: str) -> None:
        self._prefix = f"{subject}: "

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TensordError) and not error.detail.startswith(self._prefix):
            error.detail = self._prefix + error.detail
            error.args = (error.detail,)


def show(value: object) -> str:
    """A caller's value as a message quotes it: escaped, and short."""
    try:
        text = repr(value[:60] if isinstance(value, str | list) else value)
    except ValueError:  # Python prints no integer that long
        return "a number with thousands of digits"
    return text if len(text) <= 60 else text[:57] + "..."


def to_problem(error: TensordError) -> dict[str, Any]:
    """The RFC 9457 document for an error."""
    title = HTTPStatus(error.status).phrase
    return {"type": "about:blank", "title": title, "status": error.status, "code": error.code, "detail": error.detail}


def from_problem(problem: Mapping[str, Any], status: int) -> TensordError:
    """The error that a problem document describes. A code from a newer service gives the base class."""
    code = str(problem["code"])
    error = TensordError._by_code.get(code, TensordError)(str(problem["detail"]))
    error.code, error.status = code, status
    return error
