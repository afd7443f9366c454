"""The tensord SDK: run tensor ops on a tensord service.

    import tensord as td

    with td.connect("http://127.0.0.1:8470") as service:
        values, indices = service.call("cummin", x=[3, 1, 2, 1], dim=0)

The names in `__all__` are the public surface. Every module below this one is private.
"""

from tensord._client.calls import Reply
from tensord._client.service import AsyncService, Service, connect, connect_async
from tensord._launcher import embedded
from tensord.spec.errors import (
    ConnectionFailedError,
    DeviceError,
    DTypeError,
    InvalidArgumentError,
    MalformedDataError,
    MissingKernelError,
    NotFoundError,
    OutOfMemoryError,
    OutOfRangeError,
    ServiceError,
    StartupError,
    TensordError,
    TooLargeError,
)

__all__ = [
    "AsyncService",
    "ConnectionFailedError",
    "DTypeError",
    "DeviceError",
    "InvalidArgumentError",
    "MalformedDataError",
    "MissingKernelError",
    "NotFoundError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Reply",
    "Service",
    "ServiceError",
    "StartupError",
    "TensordError",
    "TooLargeError",
    "connect",
    "connect_async",
    "embedded",
]
