"""Bring a view's values here in few requests: a small base comes whole, and a large one a page at a time."""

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
    """Read-only, unless nothing else holds it."""
    session = value.device.session
    session.check_process()
    placeholders.require_data(value, chain)
    if (origin := value.origin) is not None:
        value, chain = origin[0], (*origin[1], *chain)
    if (array := at_hand(value, chain)) is not None:
        return array
    if not chain or value.nbytes <= SMALL_BYTES:
        return views.applied(session.read(value), chain)
    path, rest = _split(value, chain)
    array = session.read(views.derived(value, path))
    if array.nbytes <= SMALL_BYTES:
        array = missing.rearrange(np.copy, array)  # so that it does not hold the whole reply
        array.flags.writeable = False
        value.page = path, array
    return views.applied(array, rest)


def at_hand(value: Value, chain: Chain) -> Array | None:
    """The view's values, if they take no request."""
    if (local := value.local) is not None:
        return views.applied(local, chain)
    if (page := value.page) is not None:
        path, rest = _split(value, chain)
        if [step[:-1] for step in path] == [step[:-1] for step in page[0]]:  # whatever their signatures
            return views.applied(page[1], rest)
    return None


def _split(value: Value, chain: Chain) -> tuple[Chain, Chain]:
    """The steps that the service takes, which end at the first that is small, and those to take here."""
    limit, shape = SMALL_BYTES // value.dtype.itemsize, value.shape
    for position, step in enumerate(chain):
        if math.prod(step.shape) <= limit:
            outer, inner = _paged(shape, step, limit)
            return (*chain[:position], outer), (*inner, *chain[position + 1 :])
        shape = step.shape
    return chain, ()


def _paged(shape: Shape, step: ViewStep, limit: int) -> tuple[ViewStep, Chain]:
    """Split `x[i, j]` into `x[i, a:b]` and `[j - a]`, since a loop will ask for the neighbours next."""
    key = step.setting if step.op is getitem else ()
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
