"""How a kernel walks a tensor's memory, chosen by its flags."""

from tensord_service.shapes.meta import ShapeMeta


def memory_order(meta: ShapeMeta) -> tuple[str, list[int]]:
    """The path's name, and the dims from the slowest to the fastest.

    A `permuted` tensor is contiguous in that order, and results keep its layout. A `strided` one is in no order.
    """
    dims = list(range(len(meta.sizes)))
    if meta.is_contiguous:
        return "contiguous", dims
    if meta.is_non_overlapping_and_dense:
        return "permuted", sorted(dims, key=lambda dim: -meta.strides[dim])
    return "strided", dims
