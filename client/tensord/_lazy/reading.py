"""Bring a view's values here in few requests: a small base comes whole, and a large one a page at a time."""

import itertools
import math

from tensord._lazy import views
from tensord._lazy.graph import SMALL_BYTES, Value
from tensord._lazy.views import Chain, ViewStep
from tensord.spec.dtypes import Array


def read(value: Value, chain: Chain) -> Array:
    """Read-only, unless nothing else holds it."""
    session = value.device.session
    session.check_process()
    if (origin := value.origin) is not None:
        value, chain = origin[0], (*origin[1], *chain)
    if not chain or value.local is not None or value.nbytes <= SMALL_BYTES:
        return views.applied(session.read(value), chain)

    limit = SMALL_BYTES // value.dtype.itemsize
    first_small = next((i for i, step in enumerate(chain) if math.prod(step.shape) <= limit), None)
    if first_small is None:
        return session.read(views.derived(value, chain))
    before = chain[first_small - 1].shape if first_small else value.shape
    outer, inner = _paged(before, chain[first_small], limit)
    path, page = (*chain[:first_small], outer), value.page
    if page is None or page[0] != path:
        page = path, session.read(views.derived(value, path))
        page[1].flags.writeable = False
        value.page = page
    return views.applied(page[1], (*inner, *chain[first_small + 1 :]))


def _paged(shape: tuple[int, ...], step: ViewStep, limit: int) -> tuple[ViewStep, Chain]:
    """Split `x[i, j]` into `x[i, a:b]` and `[j - a]`, since a loop will ask for the neighbours next."""
    key = step.setting if step.op == "getitem" else ()
    dim = sum(1 for _ in itertools.takewhile(lambda entry: type(entry) is int, key)) - 1
    if dim < 0:
        return step, ()
    rows = limit // max(math.prod(step.shape), 1)
    position = key[dim] % shape[dim]
    start = position - position % rows
    stop = min(start + rows, shape[dim])
    page = ViewStep("getitem", (*key[:dim], slice(start, stop), *key[dim + 1 :]), (stop - start, *step.shape))
    return page, (ViewStep("getitem", (position - start,), step.shape),)
