"""The gradient cases, by op."""

import functools
from collections import defaultdict

from tests.service.autograd.case import Draw
from tests.service.autograd.cases import arrangement, elementwise, linalg, reductions, scans, windows


@functools.cache
def cases_by_op(seed=0):
    found = defaultdict(list)
    for family in (scans, elementwise, arrangement, reductions, linalg, windows):
        for cases in family.cases(Draw(seed, family.__name__)):
            for case in cases:
                found[case.op].append(case)
    return dict(found)
