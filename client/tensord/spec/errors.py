"""One tree of errors for both ends. The service sends one as a problem document, and the client raises it again."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar, Self

import numpy as np

_EXTENSIONS = ("step", "input", "mode", "limit", "needed", "allowed", "retry_after")


class TensordError(Exception):
    """Any error from tensord. `code` is stable; `status` is the HTTP status that goes with it.

    In a program, `step` is the position of the step that failed, and `input` the name of the input that did. `mode` is
    the id or name of a mode that was refused, and `limit` the size in bytes that a body went past. Where
    memory or disk is short, `needed` and `allowed` are bytes. `retry_after` is in seconds.
    """

    code = "error"
    status = 500
    step: int | None = None
    input: str | None = None
    mode: str | None = None
    limit: int | None = None
    needed: int | None = None
    allowed: int | None = None
    retry_after: int | None = None
    _by_code: ClassVar[dict[str, type["TensordError"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._by_code.setdefault(cls.code, cls)

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

    def __str__(self) -> str:
        return self.detail

    def with_fields(self, **extensions: int | str | None) -> Self:
        vars(self).update(extensions)
        return self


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


class LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """A matrix is singular, not positive definite or not finite, or its decomposition does not converge."""

    code = "linalg_failed"


class NotFiniteError(TensordError, FloatingPointError):
    """The `check_finite` mode found NaN or infinity in a result."""

    code, status = "not_finite", 422


class DeviceError(InvalidArgumentError):
    """A device is not there, or the operands lie on different ones."""

    code = "device_unavailable"


class MissingKernelError(TensordError, NotImplementedError):
    """The op has no kernel for the device, no rule for masked tensors, or no derivative."""

    code, status = "missing_kernel", 422


class NotFoundError(TensordError, LookupError):
    """There is no such op, route, ref or stored tensor."""

    code, status = "not_found", 404


class RefExpiredError(NotFoundError):
    """A ref's lease ran out."""

    code, status = "ref_expired", 410


class RefLostError(NotFoundError):
    """A ref is from before the service's restart, or its tensor died with a worker."""

    code, status = "ref_lost", 410


class UnknownTemplateError(NotFoundError):
    """The service does not have the steps that a program refers to by `template_id`. It has changed nothing."""

    code = "unknown_template"


class UnauthorizedError(TensordError):
    """The service needs a key, and the request has none, or one that is unknown or revoked."""

    code, status = "unauthorized", 401


class ForbiddenError(TensordError):
    """A service without keys got a foreign `Host` or `Origin`."""

    code, status = "forbidden", 403


class PreconditionError(TensordError):
    """A stored tensor is not the version that `If-Match` or `If-None-Match` asks for."""

    code, status = "precondition_failed", 412


class DeadlineError(TensordError, TimeoutError):
    """The request's time ran out, or its upload stalled. It has changed nothing."""

    code, status = "deadline_exceeded", 408


class BusyError(TensordError):
    """The queue is full, or the request waited in it too long. It has changed nothing."""

    code, status = "busy", 429
    retry_after = 1


class QuotaError(TensordError):
    """What the tenant keeps or stores leaves no room for this."""

    code, status = "quota_exceeded", 413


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


class ShuttingDownError(ServiceError):
    """The service is stopping, and takes no new work."""

    code, status = "shutting_down", 503
    retry_after = 1


class OutOfDescriptorsError(ServiceError):
    """The service cannot open another file or socket now."""

    code, status = "out_of_descriptors", 503
    retry_after = 1


class NoWorkerError(ServiceError):
    """The service has no worker for this request now, or cannot reach its scheduler."""

    code, status = "no_worker", 503
    retry_after = 1


class WorkerLostError(ServiceError):
    """The tenant's worker process ended during this request, or a cluster's worker died on each of several tries."""

    code, status = "worker_lost", 500


class StorageError(ServiceError):
    """The service's disk is full or failing. What was stored before is as it was."""

    code, status = "storage_failed", 507


class DamagedError(ServiceError):
    """A stored tensor's file is missing, or fails its checksum."""

    code, status = "tensor_damaged", 500


class ConnectionFailedError(TensordError, ConnectionError):
    """The service could not be reached, or the connection broke or timed out."""

    code, status = "connection_failed", 503


class StartupError(TensordError):
    """A service could not start here: an extra is missing, a setting is wrong, or the port is taken."""

    code = "startup_failed"


class ForkError(TensordError, RuntimeError):
    """A tensor was made in another process, before a fork."""

    code = "forked"


# No step's fault, even if they came up in one.
TRANSIENT_ERRORS = (BusyError, DeadlineError, NoWorkerError, OutOfDescriptorsError, QuotaError, ShuttingDownError)


class error_prefix:
    """Open the message of any error raised in the block with its subject: an op, an argument or a file."""

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TensordError):
            prefix_error(error, self._subject)


def prefix_error(error: TensordError, subject: str) -> TensordError:
    """As `naming`, for a path too hot for a `with` block."""
    if not error.detail.startswith(f"{subject}: "):
        error.detail = f"{subject}: {error.detail}"
        error.args = (error.detail,)
    return error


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
    problem = {"type": "about:blank", "title": title, "status": error.status, "code": error.code}
    extensions = {name: value for name in _EXTENSIONS if (value := getattr(error, name)) is not None}
    return {**problem, "detail": error.detail, **extensions}


def from_problem(problem: Mapping[str, Any], status: int) -> TensordError:
    """The error that a problem document describes. A code from a newer service gives the base class."""
    code = str(problem["code"])
    error = TensordError._by_code.get(code, TensordError)(str(problem["detail"]))
    error.code, error.status = code, status
    return error.with_fields(**{name: problem[name] for name in _EXTENSIONS if name in problem})
