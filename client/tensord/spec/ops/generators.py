"""A random number generator whose seed is a tensor, so that a program can draw new values without changing."""

from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops.definition import Tag, primitive
from tensord.spec.sizes import Size, new_shape
from tensord.spec.tensor import Tensor, TensorType

# The constants of Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
BLOCK_BYTES = 16


def _philox(seed: Tensor, shape: Sequence[Size], dtype: DType, stream: int) -> tuple[TensorType]:
    if seed.ndim:
        raise InvalidArgumentError(f"seed has shape {seed.shape}, but must have no dims")
    if seed.dtype != dtypes.int64:
        raise DTypeError(f"seed is {NAMES[seed.dtype]}, but must be int64")
    if dtype not in (dtypes.float32, dtypes.float64, dtypes.int64):
        raise DTypeError(f"dtype is {NAMES[dtype]}; use float32, float64 or int64")
    if not 0 <= stream < 2**32:
        raise InvalidArgumentError(f"stream is {stream}; use 0 to {2**32 - 1}")
    return (TensorType(new_shape(shape), dtype),)


@primitive(_philox, Tag.RANDOM, Tag.INTERNAL, seed=7, shape=[2, 3], dtype="float32")
def philox(seed: Tensor, /, shape: Sequence[Size], dtype: DType, stream: int = 0) -> Tensor:
    """Return uniform floats from 0 up to but not including 1, or int64s with 64 random bits, from Philox4x32-10.

    The key is `seed`, and the counter is the number of the block followed by `stream`. An element takes the next one
    or two of the generator's words, low word first, and a float keeps their leading bits. Every device gives the same
    values.
    """
