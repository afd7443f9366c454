"""Lowerings of the three Fourier transforms that `torch.fft`, `stft` and `istft` are built on."""

from collections.abc import Sequence

from tensord.spec.ops import fft
from tensord.spec.sizes import Size
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers

# PyTorch's `normalization` of 0, 1 or 2 divides by nothing, by the square root of the length, or by the length.
_FORWARD: tuple[fft.Norm, ...] = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@lowers("_fft_c2c")
def _complex_to_complex(out: Output, x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    if not dim:
        return x
    transform, norms = (fft.fftn, _FORWARD) if forward else (fft.ifftn, _INVERSE)
    return transform(x, axes=tuple(dim), norm=norms[normalization])


@lowers("_fft_r2c")
def _real_to_complex(out: Output, x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    return (fft.rfftn if onesided else fft.fftn)(x, axes=tuple(dim), norm=_FORWARD[normalization])


@lowers("_fft_c2r")
def _complex_to_real(out: Output, x: Tensor, dim: Sequence[int], normalization: int, last_dim_size: Size) -> Tensor:
    lengths = [*[-1] * (len(dim) - 1), last_dim_size]
    return fft.irfftn(x, s=lengths, axes=tuple(dim), norm=_INVERSE[normalization])
