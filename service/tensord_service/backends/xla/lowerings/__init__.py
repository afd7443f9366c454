"""Each primitive in JAX's terms."""

from tensord_service.backends.xla.lowerings import elementwise, indexing, linalg, manipulation, reductions, scans
from tensord_service.backends.xla.lowerings.table import Lowering

LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for family in (manipulation, elementwise, indexing, linalg, reductions, scans)
    for name, lowering in family.LOWERINGS.items()
}
