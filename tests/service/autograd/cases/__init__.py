"""The gradient cases, by op."""

import functools
from collections import defaultdict

from tests.ops.records import RECORDS
from tests.service.autograd.case import Draw, smooth
from tests.service.autograd.cases import arrangement, elementwise, linalg, reductions, scans, windows


@functools.cache
def cases_by_op(seed=0):
    found = defaultdict(list)
    for family in (scans, elementwise, arrangement, reductions, linalg, windows):
        for cases in family.cases(Draw(seed, family.__name__)):
            for case in cases:
                found[case.op].append(case)
    for name, record in RECORDS.items():
        if record.gradient:
            torch_function, samples = record.gradient
            found[name] += smooth(name, torch_function, *samples(Draw(seed, name)))
    return dict(found)
