"""The kernel of the random number generator. Each 32-bit word is held in an int64, whose products wrap around."""

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.generators import BLOCK_BYTES, KEY_INCREMENTS, MULTIPLIERS, ROUNDS
from tensord.spec.sizes import Shape
from tensord.spec.tensor import TensorType
from tensord_service.kernels.namespace import Function, Namespace, Native


def _low(x: Native) -> Native:
    return x & 0xFFFFFFFF


def _high(x: Native) -> Native:
    return _low(x >> 32)


def _philox(ns: Namespace, result: TensorType, seed: Native, shape: Shape, dtype: DType, stream: int) -> Native:
    blocks = ns.arange(-(-result.nbytes // BLOCK_BYTES))
    zeros = ns.xp.zeros_like(blocks)
    words, keys = [_low(blocks), _high(blocks), zeros + stream, zeros], [_low(seed), _high(seed)]
    for _ in range(ROUNDS):
        first, second = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = [_high(second) ^ words[1] ^ keys[0], _low(second), _high(first) ^ words[3] ^ keys[1], _low(first)]
        keys = [_low(key + increment) for key, increment in zip(keys, KEY_INCREMENTS, strict=True)]

    pairs = words[:2], words[2:]
    if dtype == dtypes.float32:
        columns = [ns.cast(word >> 8, dtype) * 2.0**-24 for word in words]
    elif dtype == dtypes.float64:
        columns = [ns.cast(high << 21 | low >> 11, dtype) * 2.0**-53 for low, high in pairs]
    else:
        columns = [high << 32 | low for low, high in pairs]
    return ns.xp.reshape(ns.flatten(ns.xp.stack(columns, axis=1))[: result.size], result.shape)


FUNCTIONS: dict[str, Function] = {"philox": _philox}
