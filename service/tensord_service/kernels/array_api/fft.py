"""Kernels of the Fourier transforms."""

from tensord.spec import dtypes
from tensord.spec.tensor import TensorType
from tensord_service.kernels.namespace import Function, Namespace, Native


def _transform(name: str, takes_real_input: bool = False) -> Function:
    def function(ns: Namespace, result: TensorType, x: Native, n: int | None, axis: int, norm: str) -> Native:
        if 0 in x.shape:  # The input is empty, so the signal is all padding.
            return ns.zeros(result.shape, result.dtype)
        dtype = dtypes.complex_of(result.dtype)
        x = ns.cast(x, dtypes.real_of(dtype) if takes_real_input else dtype)
        return getattr(ns.xp.fft, name)(x, n=n, axis=axis, norm=norm)

    return function


FUNCTIONS: dict[str, Function] = {
    **{f"fft.{name}": _transform(name) for name in ("fft", "ifft", "irfft")},
    "fft.rfft": _transform("rfft", takes_real_input=True),
}
