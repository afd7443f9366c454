"""Detect tensors that share memory. The service gets a copy of each input, so a write to one would miss the other."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tensord.spec.errors import InvalidArgumentError
from tensord.torch._arrays import memory_at

_MAX_WORK = 100_000  # the exact test takes exponential time for some strides


class Region(NamedTuple):
    """The bytes that a tensor's elements take: its first address, one past its last, and the tensor."""

    start: int
    stop: int
    tensor: torch.Tensor

    @classmethod
    def of(cls, x: torch.Tensor, start: int) -> "Region":
        last = sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
        return cls(start, start + (last + 1) * x.itemsize if x.numel() else start, x)

    def overlaps(self, other: "Region") -> bool:
        """Return whether the regions share an element. Two columns of one matrix interleave, but do not overlap."""
        if max(self.start, other.start) >= min(self.stop, other.stop):
            return False
        # The arrays are never read. Their addresses are shifted, since NumPy refuses the address 0.
        arrays = memory_at(self.start + 1, self.tensor), memory_at(other.start + 1, other.tensor)
        try:
            return np.shares_memory(*arrays, max_work=_MAX_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


def overlap_error() -> InvalidArgumentError:
    return InvalidArgumentError(
        "this function writes to a tensor that shares memory with another of its inputs or weights, or with itself; "
        "pass a clone, or pass the whole tensor and take the views inside the function"
    )


def refuse_overlapping_writes(inputs: Sequence[Any], written: Collection[int]) -> None:
    """Raise an error if an input at one of the positions `written` overlaps any input."""
    regions = {
        position: Region.of(x, x.const_data_ptr()) for position, x in enumerate(inputs) if isinstance(x, torch.Tensor)
    }
    if any(_may_overlap_itself(inputs[position]) for position in written):
        raise overlap_error()

    # In the order of their addresses, each region is compared only with the earlier ones that reach it.
    reaching: list[int] = []
    for position in sorted(regions, key=lambda position: regions[position].start):
        region = regions[position]
        reaching = [other for other in reaching if regions[other].stop > region.start]
        if any((position in written or other in written) and region.overlaps(regions[other]) for other in reaching):
            raise overlap_error()
        reaching.append(position)


def _may_overlap_itself(x: torch.Tensor) -> bool:
    if x.is_contiguous():
        return False
    last = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= last:
            return True
        last += (size - 1) * stride
    return False
