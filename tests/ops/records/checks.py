"""The op that raises an error on the service."""

import numpy as np

import tensord as td
from tensord.spec.ops import checks
from tests.ops.record import FLAGS, VECTOR, Invalid, OutOfRange, Record, WrongDType, fails, refuses
from tests.ops.samples import SHAPES, call
from tests.support.arrays import ALL

TRUE, FALSE = np.array(True), np.array(False)


def _samples(draw, dtype):
    yield call(draw.edgy((4, 6), dtype), TRUE, "never {}", value=np.array(3))
    yield from (call(draw(shape, dtype), TRUE, "never") for shape in SHAPES)


RECORDS = {
    "check": Record(
        ALL,
        _samples,
        lambda x, *condition, **value: x,
        refusals=[
            fails(Invalid, "x is wrong", VECTOR, FALSE, "x is wrong"),
            fails(Invalid, "even if empty", VECTOR[:0], FALSE, "even if empty"),
            fails(OutOfRange, "index -7 of {}", VECTOR, FALSE, "index {} of {}", "out_of_range", np.array(-7)),
            fails(td.LinAlgError, "{0.real} %s 0.5", VECTOR, FALSE, "{0.real} %s {}", "linalg_failed", np.array(0.5)),
            refuses(Invalid, "must have no dims", VECTOR, FLAGS, "message"),
            refuses(WrongDType, "must be bool", VECTOR, np.array(1), "message"),
            refuses(td.TooLargeError, "use at most 500", VECTOR, TRUE, "x" * 501),
        ],
        function=checks.check,
    ).with_gradient(lambda x, *rest: x, lambda draw: [call(draw(2, 3), TRUE, "never")]),
}
