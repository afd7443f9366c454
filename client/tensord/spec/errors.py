"""The errors of both the client and the service, which travel between them as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar, Self

import numpy as np

_EXTENSION_FIELDS = ("step", "input", "mode", "limit", "needed", "allowed", "retry_after", "sheet", "sheets")


class TensordError(Exception):
    """The base class of tensord's errors. `code` is a stable identifier, and `status` is the matching HTTP status.

    The other attributes are None unless they apply. `step` is the position of the program's step that failed, and
    `input` is the name of the input that failed. `mode` is the id or name of a rejected mode. `limit` is the size in
    bytes that a body exceeded. When memory or disk space is short, `needed` and `allowed` are in bytes. `retry_after`
    is in seconds. For a workbook, `sheet` is the sheet that was read, and `sheets` are those to choose from.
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
    sheet: str | None = None
    sheets: list[str] | None = None
    _by_code: ClassVar[dict[str, type["TensordError"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._by_code.setdefault(cls.code, cls)

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

    def __str__(self) -> str:
        return self.detail

    def with_fields(self, **extensions: int | str | list[str] | None) -> Self:
        """Set attributes such as `step` or `input`, and return this error."""
        vars(self).update(extensions)
        return self


class MalformedDataError(TensordError, ValueError):
    """A request body or a file is not valid in its format."""

    code, status = "malformed_data", 400


class InvalidArgumentError(TensordError, ValueError):
    """An argument is missing, unknown, or has a value that the op cannot take."""

    code, status = "invalid_argument", 422


class OutOfRangeError(InvalidArgumentError, IndexError):
    """A dim or an index is out of range for its tensor."""

    code = "out_of_range"


class DTypeError(InvalidArgumentError, TypeError):
    """A dtype is unknown, or the op does not support it."""

    code = "unsupported_dtype"


class LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """A matrix is singular, not positive definite or not finite, or its decomposition does not converge."""

    code = "linalg_failed"


class NotFiniteError(TensordError, FloatingPointError):
    """The `check_finite` mode found NaN or infinity in a result."""

    code, status = "not_finite", 422


class DeviceError(InvalidArgumentError):
    """A device is not available, or the operands are on different devices."""

    code = "device_unavailable"


class MissingKernelError(TensordError, NotImplementedError):
    """The op has no kernel for the device, no rule for masked tensors, or no derivative."""

    code, status = "missing_kernel", 422


class NotFoundError(TensordError, LookupError):
    """There is no such op, route, ref or stored tensor."""

    code, status = "not_found", 404


class RefExpiredError(NotFoundError):
    """The lease on a tensor has expired, so its ref is no longer valid."""

    code, status = "ref_expired", 410


class RefLostError(NotFoundError):
    """A ref dates from before the service restarted, or the worker process or Dask worker with its tensor died."""

    code, status = "ref_lost", 410


class UnknownTemplateError(NotFoundError):
    """The service does not know the program's `template_id`. The request has changed nothing."""

    code = "unknown_template"


class UnauthorizedError(TensordError):
    """The service needs a key, and the request has none, or one that is unknown or revoked."""

    code, status = "unauthorized", 401


class ForbiddenError(TensordError):
    """A service that runs without keys received a `Host` or `Origin` header that names another site."""

    code, status = "forbidden", 403


class PreconditionError(TensordError):
    """A stored tensor is not the version that `If-Match` or `If-None-Match` asks for."""

    code, status = "precondition_failed", 412


class DeadlineError(TensordError, TimeoutError):
    """The request's deadline passed, or its upload stalled. The request has changed nothing."""

    code, status = "deadline_exceeded", 408


class BusyError(TensordError):
    """The queue is full, or the request waited in it too long. The request has changed nothing."""

    code, status = "busy", 429
    retry_after = 1


class QuotaError(TensordError):
    """The request would take the tenant over its memory or storage quota."""

    code, status = "quota_exceeded", 413


class MethodNotAllowedError(TensordError):
    """The route does not take this HTTP method."""

    code, status = "method_not_allowed", 405


class NotAcceptableError(TensordError):
    """The result cannot be written in the format that was asked for."""

    code, status = "not_acceptable", 406


class TooLargeError(TensordError):
    """The input exceeds one of the documented limits."""

    code, status = "too_large", 413


class UnsupportedMediaTypeError(TensordError):
    """The body's format is not one that the service reads."""

    code, status = "unsupported_media_type", 415


class ServiceError(TensordError):
    """The service failed, or the reply came from something else, such as a proxy."""

    code, status = "internal_error", 500


class OutOfMemoryError(ServiceError):
    """The device does not have enough free memory for this request now."""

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
    """The service has no worker available for this request now, or cannot reach its Dask scheduler."""

    code, status = "no_worker", 503
    retry_after = 1


class WorkerLostError(ServiceError):
    """The tenant's worker process ended during this request, or a Dask worker died on each of several attempts."""

    code, status = "worker_lost", 500


class StorageError(ServiceError):
    """The service's disk is full or failing. Whatever was stored before is unchanged."""

    code, status = "storage_failed", 507


class DamagedError(ServiceError):
    """A stored tensor's file is missing, or fails its checksum."""

    code, status = "tensor_damaged", 500


class ConnectionFailedError(TensordError, ConnectionError):
    """The service could not be reached, or the connection broke or timed out."""

    code, status = "connection_failed", 503


class StartupError(TensordError):
    """A service could not start on this machine: an extra is missing, a setting is wrong, or the port is in use."""

    code = "startup_failed"


class ForkError(TensordError, RuntimeError):
    """A tensor is used in a forked child process, but was created in the parent."""

    code = "forked"


# These depend on the state of the service, so they are not blamed on the step during which they were raised.
TRANSIENT_ERRORS = (BusyError, DeadlineError, NoWorkerError, OutOfDescriptorsError, QuotaError, ShuttingDownError)


class error_prefix:
    """A context manager that starts the message of any `TensordError` with `subject`: an op, an argument or a file."""

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TensordError):
            prefix_error(error, self._subject)


def prefix_error(error: TensordError, subject: str) -> TensordError:
    """Start the error's message with `subject`. Hot paths call this in an `except` clause instead of `error_prefix`."""
    if not error.detail.startswith(f"{subject}: "):
        error.detail = f"{subject}: {error.detail}"
        error.args = (error.detail,)
    return error


def show(value: object) -> str:
    """Return the `repr` of a caller's value, cut to 60 characters, for use in an error message."""
    try:
        text = repr(value[:60] if isinstance(value, str | list) else value)
    except ValueError:  # Python refuses to print an integer that long
        return "a number with thousands of digits"
    return text if len(text) <= 60 else text[:57] + "..."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def to_problem(error: TensordError) -> dict[str, Any]:
    """Return the RFC 9457 problem document for an error."""
    title = HTTPStatus(error.status).phrase
    problem = {"type": "about:blank", "title": title, "status": error.status, "code": error.code}
    extensions = {name: value for name in _EXTENSION_FIELDS if (value := getattr(error, name)) is not None}
    return {**problem, "detail": error.detail, **extensions}


def from_problem(problem: Mapping[str, Any], status: int) -> TensordError:
    """Return the error that a problem document describes. An unknown code gives a plain `TensordError`."""
    code = str(problem["code"])
    error = TensordError._by_code.get(code, TensordError)(str(problem["detail"]))
    error.code, error.status = code, status
    return error.with_fields(**{name: problem[name] for name in _EXTENSION_FIELDS if name in problem})
