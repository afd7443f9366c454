"""Convolution and pooling."""

from functools import partial

from tests.ops.records.windows import theirs
from tests.ops.samples import call
from tests.service.autograd.case import smooth


def cases(r):
    yield smooth(
        "convolution",
        partial(theirs, "conv"),
        call(r(1, 2, 4, 3), r(2, 1, 2, 2), r(2), stride=(2, 1), padding=1, groups=2),
        call(r(1, 1, 19), r(1, 1, 17)),
    )
    pools = call(r(1, 1, 4, 5), 3, stride=2, padding=1, ceil_mode=True), call(r(1, 1, 20), 17, stride=2)
    for name in ("max_pool", "avg_pool"):
        yield smooth(name, partial(theirs, name), *pools)
