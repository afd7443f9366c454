"""One record for each op, in a module for each family."""

from tests.ops.records import (
    casts,
    checks,
    creation,
    elementwise,
    fft,
    generators,
    gradients,
    groups,
    indexing,
    joining,
    layers,
    linalg,
    masks,
    neural,
    products,
    random,
    recurrences,
    reductions,
    rolling,
    scans,
    sorting,
    statistic_steps,
    statistics,
    views,
    window_steps,
    windows,
)

_FAMILIES = (
    scans, rolling, recurrences, groups, elementwise, casts, creation, random, views, joining, indexing, reductions,
    sorting, statistics, products, linalg, fft, neural, windows, masks, gradients, statistic_steps, checks,
    generators,
    layers, window_steps,
)  # fmt: skip
RECORDS = {name: record for family in _FAMILIES for name, record in family.RECORDS.items()}
