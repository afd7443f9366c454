"""Lowerings of the random ops that transform uniform numbers directly.

The values differ from those of PyTorch's generators, as they do between its CPU and CUDA, but follow the same laws.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import tensord as td
from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops.generators import philox
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import checked
from tensord.torch._aten.searching import search_rows
from tensord.torch._aten.table import Output, lowers

aten = torch.ops.aten


def draw(out: Output, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
    """Return uniform numbers from 0 up to but not including 1, by default in the precision that the op computes in."""
    if dtype is None:
        dtype = dtypes.float64 if dtypes.real_of(out.dtype) == dtypes.float64 else dtypes.float32
    return philox(out.context.new_seed(), tuple(shape), dtype)


def draw_normal(out: Output, shape: Sequence[int], dtype: DType | None = None) -> Tensor:
    """Return standard normal numbers, by the Box-Muller transform. Those of a complex op have half in each part."""
    pairs = draw(out, (2, *shape), dtype)
    energy, angle = -td.log1p(-pairs[0, ...]), pairs[1, ...] * math.tau
    if out.dtype in dtypes.COMPLEXES:
        return td.make_complex(td.cos(angle), td.sin(angle)) * td.sqrt(energy)
    return td.sqrt(2 * energy) * td.cos(angle)


def draw_exponential(out: Output, shape: Sequence[int]) -> Tensor:
    """Return standard exponential numbers in float64. None is zero, so that they can be divisors."""
    return -td.log1p(-td.maximum(draw(out, shape, dtypes.float64), 2.0**-54))


def require(holds: bool, name: str, value: Any, advice: str) -> None:
    if not holds:
        raise InvalidArgumentError(f"{name} is {value}; use {advice}")


def require_floating(out: Output, allowed: Sequence[DType] = dtypes.FLOATS) -> None:
    if out.dtype not in allowed:
        raise DTypeError(f"{out.op.overloadpacket.__name__} draws floats, so it cannot give {NAMES[out.dtype]}")


def _shape(like: Tensor | Sequence[int]) -> Sequence[int]:
    return like.shape if isinstance(like, Tensor) else like


@lowers("uniform rand rand.generator rand_like rand_like.generator")
def _uniform(out: Output, like: Tensor | Sequence[int], low: float = 0, high: float = 1, **_: Any) -> Tensor:
    require_floating(out, (*dtypes.FLOATS, *dtypes.COMPLEXES))
    if out.dtype in dtypes.COMPLEXES:
        part = out._replace(dtype=dtypes.real_of(out.dtype))
        return td.make_complex(_uniform(part, like, low, high), _uniform(part, like, low, high))

    is_valid = 0 <= high - low <= float(dtypes.finfo(out.dtype).max)
    require(is_valid, "the range", f"{low} to {high}", f"an ascending range whose width fits in {NAMES[out.dtype]}")
    x = draw(out, _shape(like))
    if (low, high, x.dtype) == (0, 1, out.dtype):
        return x
    x = out.cast(x * (high - low) + low)
    return td.where(x >= out.cast(high), out.cast(low), x)  # Rounding can reach the excluded end.


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal(out: Output, mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
    shape = td.broadcast_shapes(*[x.shape for x in (mean, std) if isinstance(x, Tensor)])
    return _normal_of_shape(out, mean, std, shape)


@lowers("normal.float_float")
def _normal_of_shape(out: Output, mean: Any, std: Any, size: Sequence[int], **_: Any) -> Tensor:
    require_floating(out, (*dtypes.FLOATS, *dtypes.COMPLEXES))
    if isinstance(std, Tensor):
        std = checked(std, std >= 0, "std holds {}; use 0 or more", values=std)
    else:
        require(std >= 0, "std", std, "0 or more")
        if out.dtype in dtypes.COMPLEXES and not isinstance(mean, Tensor):  # PyTorch adds a number to both parts.
            mean = complex(mean, mean)
    return td.add(draw_normal(out, size) * std, mean)


@lowers("normal_functional randn randn.generator randn_like randn_like.generator")
def _normal_like(out: Output, like: Tensor | Sequence[int], mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return _normal_of_shape(out, mean, std, _shape(like))


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """Return the lowest integer of a dtype and the one above its highest. For a float, those between are exact."""
    if dtype in dtypes.INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) + 1
    if dtype == dtypes.bool_:
        return 0, 2
    limit = 2 ** (int(dtypes.finfo(dtype).nmant) + 1)
    return -limit, limit + 1


@lowers("random.from randint_like.low_dtype randint_like.low_generator_dtype")
def _integers(out: Output, like: Tensor | Sequence[int], low: int, high: int | None, **_: Any) -> Tensor:
    """Take the remainder of 64 random bits, as PyTorch does."""
    lowest, end = _whole_numbers(out.dtype)
    high = end if high is None else high
    require(low < high, "the range", f"{low} to {high}", "a lower end that is less than the upper end")
    if not dtypes.is_inexact(out.dtype):
        require(lowest <= low and high <= end, "the range", f"{low} to {high}", f"one within {lowest} to {end}")

    bits = draw(out, _shape(like), dtypes.int64)
    if high - low >= 2**64:
        return bits
    if high - low >= 2**63:
        return (bits.astype(dtypes.uint64) % (high - low)).astype(dtypes.int64) + low
    x = bits % (high - low) + low
    if out.dtype in dtypes.FLOATS and (low < lowest or high > end):  # Rounding could leave the range.
        first, last = -_rounded_down(-low, out.dtype), _rounded_down(high - 1, out.dtype)
        require(first <= last, "the range", f"{low} to {high}", f"one that holds a number of {NAMES[out.dtype]}")
        return td.clip(x, first, last)
    return x


def _rounded_down(number: int, dtype: DType) -> int:
    """Return the largest value of a floating dtype that is at most `number`."""
    limits = dtypes.finfo(dtype)
    dropped = max(abs(number).bit_length() - int(limits.nmant) - 1, 0)
    return min(number >> dropped << dropped, int(float(limits.max)))


@lowers("random random.to randint_like randint_like.generator")
def _integers_from_zero(out: Output, like: Tensor, high: int | None = None, **_: Any) -> Tensor:
    return _integers(out, like, 0, high)


@lowers("randint_like.Tensor randint_like.Tensor_generator")
def _integers_below_tensor(out: Output, like: Tensor, high: Tensor, **_: Any) -> Tensor:
    high = high.astype(dtypes.int64)
    is_valid = high > 0 if dtypes.is_inexact(out.dtype) else (high > 0) & (high <= _whole_numbers(out.dtype)[1])
    high = checked(high, is_valid, f"high is {{}}; use a positive number that fits {NAMES[out.dtype]}", values=high)
    return draw(out, like.shape, dtypes.int64) % high


@lowers("randint randint.generator randint.low randint.low_generator")
def _randint(out: Output, *arguments: Any, **_: Any) -> Tensor:
    *low, high, size = arguments
    return _integers(out, size, low[0] if low else 0, high)


@lowers("randperm randperm.generator")
def _randperm(out: Output, n: int, **_: Any) -> Tensor:
    end = _whole_numbers(out.dtype)[1]
    require(out.dtype == dtypes.int64 or n <= end, "n", n, f"at most {end} for {NAMES[out.dtype]}")
    return td.argsort(draw(out, (n,), dtypes.int64))


def _checked_probability(p: Any) -> Any:
    if isinstance(p, Tensor):
        return checked(p, (p >= 0) & (p <= 1), "a probability is {}; use 0 to 1", values=p)
    require(0 <= p <= 1, "the probability", p, "0 to 1")
    return p


@lowers("bernoulli bernoulli.p bernoulli.Tensor")
def _bernoulli(out: Output, x: Tensor, p: Any = None, **_: Any) -> Tensor:
    p = _checked_probability(x if p is None else p)
    # The 24 bits of a float32 would make a rare event noticeably too frequent.
    needs_double = p.dtype == dtypes.float64 if isinstance(p, Tensor) else 0 < min(p, 1 - p) < 2**-10
    return td.less(draw(out, x.shape, dtypes.float64 if needs_double else dtypes.float32), p)


@lowers("native_dropout")
def _dropout(out: Output, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, td.ones(x.shape, dtype=dtypes.bool_, device=out.device)
    mask = _bernoulli(out, x, 1 - _checked_probability(p))
    return _scale_kept(out, x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


@lowers("native_dropout_backward")
def _scale_kept(out: Output, x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return td.multiply(out.widened.cast(x), mask) * scale


@lowers("exponential")
def _exponential(out: Output, x: Tensor, lambd: float = 1.0, **_: Any) -> Tensor:
    require_floating(out)
    require(lambd > 0, "lambd", lambd, "a positive rate")
    return draw_exponential(out, x.shape) / lambd


@lowers("geometric")
def _geometric(out: Output, x: Tensor, p: float, **_: Any) -> Tensor:
    require(0 < p < 1, "p", p, "a probability between 0 and 1, without those ends")
    return td.ceil(draw_exponential(out, x.shape) / -math.log1p(-p))


@lowers("cauchy")
def _cauchy(out: Output, x: Tensor, median: float = 0.0, sigma: float = 1.0, **_: Any) -> Tensor:
    require_floating(out)
    require(sigma > 0, "sigma", sigma, "a positive scale")
    return td.tan((draw(out, x.shape, dtypes.float64) - 0.5) * math.pi) * sigma + median


@lowers("log_normal")
def _log_normal(out: Output, x: Tensor, mean: float = 1.0, std: float = 2.0, **_: Any) -> Tensor:
    require_floating(out)
    require(std > 0, "std", std, "a positive number")
    return td.exp(_normal_like(out, x, mean, std))


@lowers("multinomial")
def _multinomial(out: Output, x: Tensor, num_samples: int, replacement: bool = False, **_: Any) -> Tensor:
    require_floating(out._replace(dtype=x.dtype))
    require(x.shape[-1] > 0, "the number of categories", x.shape[-1], "1 or more")
    require(num_samples > 0, "num_samples", num_samples, "1 or more")
    is_valid = (x >= 0) & (x < math.inf)
    weights = checked(x, is_valid, "a probability is {}; use finite numbers of 0 or more", values=x)
    weights = checked(weights, td.any(x > 0, axis=-1), "the probabilities of a row are all 0; one must be positive")
    weights = weights.astype(dtypes.float64)

    if replacement or num_samples == 1:
        totals = td.cumsum(weights, -1)
        points = draw(out, (*x.shape[:-1], num_samples), dtypes.float64) * totals[..., -1:]
        return search_rows(totals, points, right=True)
    require(num_samples <= x.shape[-1], "num_samples", num_samples, f"at most {x.shape[-1]}, or replacement=True")
    # The categories arrive in this order if each waits for an exponential time whose rate is its weight.
    return td.topk(weights / draw_exponential(out, x.shape), num_samples).indices


@lowers("rrelu_with_noise_functional")
def _rrelu(
    out: Output,
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    require(lower <= upper, "the range", f"{lower} to {upper}", "an ascending range")
    if not training:
        return td.where(x > 0, x, out.widened.cast(x) * ((lower + upper) / 2)), noise
    noise = td.where(x <= 0, _uniform(out, x, lower, upper), 1)
    return x * noise, noise


def _rrelu_writing_noise(x: Any, noise: Any, *args: Any, **kwargs: Any) -> Any:
    result, new_noise = aten.rrelu_with_noise_functional(x, noise, *args, **kwargs)
    noise.copy_(new_noise)
    return result


# These write to an argument that is not their result, so they do not follow from the functional op by themselves.
DECOMPOSITIONS = {
    aten.rrelu_with_noise.default: _rrelu_writing_noise,
    aten.rrelu_with_noise_.default: lambda x, *args, **kwargs: x.copy_(_rrelu_writing_noise(x, *args, **kwargs)),
}
