"""The tensord SDK: an Array API namespace whose tensors live on a tensord service.

    import tensord as td

    with td.connect("http://127.0.0.1:8470") as service:
        x = td.asarray([3.0, 1.0, 2.0])
        print(td.cummin(x * 2, dim=0).values.numpy())  # one request

The names in `__all__`, and in those of `linalg`, `fft` and `random`, are the public surface. All else is private.
"""

# ruff: noqa: I001, RUF022
# fmt: off
from math import e, inf, nan, pi

from tensord import fft, linalg, random
from tensord._http.calls import Reply
from tensord._http.saved_programs import SavedProgram, SavedPrograms
from tensord._http.service import AsyncService, Service, connect, connect_async
from tensord._http.named_tensors import StoredTensors, TensorInfo
from tensord._launcher import embedded
from tensord._lazy import recorder as _recorder
from tensord._lazy.scopes import Mode
from tensord._namespace.explanation import Explanation, explain, placeholder
from tensord._namespace.gradients import grad, value_and_grad
from tensord._namespace.inspection import (
    __array_namespace_info__, broadcast_shapes, can_cast, finfo, iinfo, isdtype, result_type,
)
from tensord._namespace.modes import disable, mode
from tensord._namespace.transfers import asarray, from_dlpack, sync
from tensord.spec import binding as _binding, dtypes as _dtypes
from tensord.spec.dtypes import (
    bfloat16, complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32,
    uint64,
)
from tensord.spec.errors import (
    BusyError, ConnectionFailedError, DTypeError, DamagedError, DeadlineError, DeviceError, ForbiddenError, ForkError,
    InvalidArgumentError, LinAlgError, MalformedDataError, MissingKernelError, NoWorkerError, NotFiniteError,
    NotFoundError, OutOfDescriptorsError, OutOfMemoryError, OutOfRangeError, PreconditionError, QuotaError,
    RefExpiredError, RefLostError, ServiceError, ShuttingDownError, StartupError, StorageError, TensordError,
    TooLargeError, UnauthorizedError, WorkerLostError,
)
from tensord.spec.ops.casts import astype, contiguous, imag, make_complex, real, to_device
from tensord.spec.ops.creation import (
    arange, empty, empty_like, eye, full, full_like, linspace, meshgrid, ones, ones_like, tril, triu, zeros, zeros_like,
)
from tensord.spec.ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or,
    bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign, cos, cosh, divide, equal, erf, exp, expm1, floor,
    floor_divide, greater, greater_equal, hypot, isfinite, isinf, isnan, less, less_equal, log, log10, log1p, log2,
    logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, nextafter,
    not_equal, positive, pow, reciprocal, remainder, round, sign, signbit, sin, sinh, sqrt, square, subtract, tan, tanh,
    trunc, where,
)
from tensord.spec.ops.gradients import stop_gradient
from tensord.spec.ops.indexing import getitem, scatter_add, setitem, take, take_along_axis
from tensord.spec.ops.joining import concat, diff, pad, repeat, roll, stack, tile
from tensord.spec.ops.masks import filled, mask_nans, mask_of, with_mask
from tensord.spec.ops.neural import gelu, layer_norm, log_softmax, logsumexp, relu, rsqrt, sigmoid, softmax
from tensord.spec.ops.products import einsum, matmul, tensordot, vecdot
from tensord.spec.ops.reductions import all, any, argmax, argmin, count_nonzero, max, mean, min, prod, std, sum, var
from tensord.spec.ops.scans import cummax, cummin, cumprod, cumsum, cumulative_prod, cumulative_sum, logcumsumexp
from tensord.spec.ops.sorting import (
    argsort, isin, nonzero, searchsorted, sort, topk, unique_all, unique_counts, unique_inverse, unique_values,
)
from tensord.spec.ops.views import (
    broadcast_arrays, broadcast_to, expand_dims, flip, matrix_transpose, moveaxis, permute_dims, reshape, squeeze,
    unstack,
)
from tensord.spec.ops.windows import avg_pool, convolution, max_pool
from tensord.spec.symbolic.values import SymBool, SymInt, symbol
from tensord.spec.tensor import Tensor

__array_api_version__ = "2025.12"
bool = _dtypes.bool_
newaxis = None

_binding.set_outermost(_recorder.record)

__all__ = [
    # Connections and tensors
    "AsyncService", "Reply", "SavedProgram", "SavedPrograms", "Service", "StoredTensors", "Tensor", "TensorInfo",
    "asarray", "connect", "connect_async", "embedded", "from_dlpack", "sync",
    # Errors
    "BusyError", "ConnectionFailedError", "DTypeError", "DamagedError", "DeadlineError", "DeviceError",
    "ForbiddenError", "ForkError", "InvalidArgumentError", "LinAlgError", "MalformedDataError", "MissingKernelError",
    "NoWorkerError", "NotFiniteError", "NotFoundError", "OutOfDescriptorsError", "OutOfMemoryError", "OutOfRangeError",
    "PreconditionError", "QuotaError", "RefExpiredError", "RefLostError", "ServiceError", "ShuttingDownError",
    "StartupError", "StorageError", "TensordError", "TooLargeError", "UnauthorizedError", "WorkerLostError",
    # Dtypes, constants and inspection
    "bool", "bfloat16", "complex64", "complex128", "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "e", "inf", "nan", "newaxis", "pi", "__array_api_version__",
    "__array_namespace_info__", "broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type",
    # Modes, gradients and gaps
    "Mode", "disable", "filled", "grad", "mask_nans", "mask_of", "mode", "stop_gradient", "value_and_grad", "with_mask",
    # Programs without data
    "Explanation", "SymBool", "SymInt", "explain", "placeholder", "symbol",
    # Ops
    "fft", "linalg", "random", "abs", "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin", "argsort",
    "asin", "asinh", "astype", "atan", "atan2", "atanh", "avg_pool", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "broadcast_arrays", "broadcast_to",
    "ceil", "clip", "concat", "conj", "contiguous", "convolution", "copysign", "cos", "cosh", "count_nonzero", "cummax",
    "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff", "divide", "einsum", "empty",
    "empty_like", "equal", "erf", "exp", "expand_dims", "expm1", "eye", "flip", "floor", "floor_divide", "full",
    "full_like", "gelu", "getitem", "greater", "greater_equal", "hypot", "imag", "isfinite", "isin", "isinf", "isnan",
    "layer_norm", "less", "less_equal", "linspace", "log", "log10", "log1p", "log2", "log_softmax", "logaddexp",
    "logcumsumexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp", "make_complex", "matmul",
    "matrix_transpose", "max", "max_pool", "maximum", "mean", "meshgrid", "min", "minimum", "moveaxis", "multiply",
    "negative", "nextafter", "nonzero", "not_equal", "ones", "ones_like", "pad", "permute_dims", "positive", "pow",
    "prod", "real", "reciprocal", "relu", "remainder", "repeat", "reshape", "roll", "round", "rsqrt", "scatter_add",
    "searchsorted", "setitem", "sigmoid", "sign", "signbit", "sin", "sinh", "softmax", "sort", "sqrt", "square",
    "squeeze", "stack", "std", "subtract", "sum", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile",
    "to_device", "topk", "tril", "triu", "trunc", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "unstack", "var", "vecdot", "where", "zeros", "zeros_like",
]
