"""Each primitive in JAX's terms."""

from tensord_service.backends.xla.lowerings import arranging, elementwise, indexing, linalg, reductions, scans
from tensord_service.backends.xla.lowerings.table import Lowering

LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for family in (arranging, elementwise, indexing, linalg, reductions, scans)
    for name, lowering in family.LOWERINGS.items()
}
