"""Read a view in few requests.

A small base is downloaded whole. A large one is read a page at a time: a small slice around the requested element,
which is cached until the next page is read.
"""

import itertools
import math

import numpy as np

from tensord._lazy import placeholders, views
from tensord._lazy.graph import SMALL_BYTES, Value
from tensord._lazy.views import Chain, ViewStep
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.ops.indexing import getitem
from tensord.spec.sizes import Shape


def read(value: Value, chain: Chain) -> Array:
    """Return the data of a view. The array is read-only if it is cached, and otherwise belongs to the caller."""
    session = value.device.session
    session.check_process()
    placeholders.require_data(value, chain)
    if (origin := value.origin) is not None:
        value, chain = origin[0], (*origin[1], *chain)
    if (array := read_cached(value, chain)) is not None:
        return array
    if not chain or value.nbytes <= SMALL_BYTES:
        return views.apply_to_array(session.read(value), chain)
    remote_steps, local_steps = _split_chain(value, chain)
    array = session.read(views.record_view(value, remote_steps))
    if array.nbytes <= SMALL_BYTES:
        array = missing.rearrange(np.copy, array)  # Copy it, so that it does not keep the whole reply alive.
        array.flags.writeable = False
        value.page = remote_steps, array
    return views.apply_to_array(array, local_steps)


def read_cached(value: Value, chain: Chain) -> Array | None:
    """Return the data of a view if that needs no request, and otherwise None."""
    if (local := value.local) is not None:
        return views.apply_to_array(local, chain)
    if (page := value.page) is not None:
        remote_steps, local_steps = _split_chain(value, chain)
        # Compare the steps without their signatures.
        if [step[:-1] for step in remote_steps] == [step[:-1] for step in page[0]]:
            return views.apply_to_array(page[1], local_steps)
    return None


def _split_chain(value: Value, chain: Chain) -> tuple[Chain, Chain]:
    """Split a chain into the steps for the service, up to the first with a small result, and those for NumPy."""
    limit, shape = SMALL_BYTES // value.dtype.itemsize, value.shape
    for position, step in enumerate(chain):
        if math.prod(step.shape) <= limit:
            outer, inner = _widen_to_page(shape, step, limit)
            return (*chain[:position], outer), (*inner, *chain[position + 1 :])
        shape = step.shape
    return chain, ()


def _widen_to_page(shape: Shape, step: ViewStep, limit: int) -> tuple[ViewStep, Chain]:
    """Split `x[i, j]` into `x[i, a:b]` and `[j - a]`, since a loop is likely to read the neighbours next."""
    key = step.argument if step.op is getitem else ()
    dim = sum(1 for _ in itertools.takewhile(lambda entry: type(entry) is int, key)) - 1
    if dim < 0:
        return step, ()
    rows = limit // max(math.prod(step.shape), 1)
    position = key[dim] % shape[dim]
    start = position - position % rows
    stop = min(start + rows, shape[dim])
    page_key = (*key[:dim], slice(start, stop), *key[dim + 1 :])
    page = ViewStep(getitem, page_key, (stop - start, *step.shape), step.scope)
    return page, (ViewStep(getitem, (position - start,), step.shape),)
