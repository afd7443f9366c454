"""Fill the image's kernel cache: the scans and sums on the common dtypes, down columns and along rows, and `erf`."""

import itertools

import numpy as np

import tensord as td

SCANS = ("cummin", "cummax", "cumsum", "cumprod", "logcumsumexp")
FLOATS = ("float32", "float64")

with td.embedded(device="cpu") as service:
    for op, dtype, dim in itertools.product(SCANS, (*FLOATS, "int64"), (0, 1)):
        x = np.ones((2, 2), dtype)
        service.call(op, x=x, dim=dim)
        # A sharded scan needs these two as well, and each new worker would compile them during its first request.
        service.call(op, x=x, dim=dim, reset=np.eye(2, dtype=bool))
        service.call(op, x=x, dim=dim, carry=True)
    for dtype in FLOATS:
        service.call("erf", x=np.ones(2, dtype))
        for op, axis in itertools.product(("sum", "var"), (0, 1)):
            service.call(op, x=np.ones((128, 128), dtype), axis=axis)  # a smaller tensor needs no compiled kernel
