"""Sums of products."""

import numpy as np

from tests.ops.dtype_rules import cast, common, rounded, wide
from tests.ops.record import MATRIX, SCALAR, SUMMED, VECTOR, WHOLES, Invalid, Record, WrongDType, bad_axis, refuses
from tests.ops.samples import Call, call
from tests.support.arrays import ALL


def product(function, cases, refusals, dtypes=ALL):
    """Each case is a call, with a list of sizes in place of each tensor."""

    def samples(draw, dtype):
        for args, kwargs in cases:
            for last in (dtype, draw.partner(dtype, dtypes)):
                given = [draw(shape, dtype) if isinstance(shape, list) else shape for shape in args[:-1]]
                yield call(*given, draw(args[-1], last), **kwargs)

    def reference(*args, **kwargs):
        dtype = common(*[x for x in args if isinstance(x, np.ndarray)])
        return rounded(function(*Call(args, {}).map(lambda x: wide(cast(x, dtype))).args, **kwargs), dtype)

    return Record(dtypes, samples, reference, SUMMED, refusals)


# fmt: off
RECORDS = {
    "matmul": product(
        np.matmul,
        [call([3, 4], [4, 5]), call([4], [4]), call([4], [2, 4, 3]), call([2, 3, 4], [4]), call([2, 3, 4], [4, 2]),
         call([2, 1, 3, 4], [3, 4, 2]), call([3, 0], [0, 2]), call([0, 3], [3, 2]), call([0, 2, 3], [3, 2]),
         call([0], [0]), call([5, 300], [300, 4])],
        [refuses(Invalid, "cannot be multiplied: 3 columns, 2 rows", MATRIX, MATRIX),
         refuses(Invalid, "a 0-d tensor has no rows", SCALAR, VECTOR),
         refuses(Invalid, "do not broadcast", np.ones((2, 1, 1)), np.ones((3, 1, 1))),
         refuses(WrongDType, "no integer dtype holds both", WHOLES, WHOLES.astype("uint64"))],
    ),
    "tensordot": product(
        np.tensordot,
        [call([2, 3, 4], [3, 4, 2]), call([2, 3], [3, 4], axes=1), call([2], [3, 2], axes=0), call([], [], axes=0),
         call([2, 3, 4], [4, 5, 2], axes=([0, -1], [2, 0])), call([2, 3], [2, 4], axes=(0, 0)), call([3, 4], [3, 4]),
         call([2, 0], [0, 3], axes=1)],
        [refuses(Invalid, "axes is 2; use 0 to 1", MATRIX, VECTOR),
         refuses(Invalid, "the sizes [3] and [2]", MATRIX, MATRIX, axes=1),
         refuses(Invalid, "twice", MATRIX, MATRIX, axes=([0, 0], [0, 1]))],
    ),
    "vecdot": product(
        np.vecdot,
        [call([3, 4], [3, 4]), call([4], [4]), call([2, 1, 4], [3, 4]), call([4, 3], [2, 4, 1], axis=-2),
         call([4, 3], [4, 3], axis=0), call([2, 0], [0]), call([0, 3], [3])],
        [*bad_axis(MATRIX, MATRIX), refuses(Invalid, "the vectors have 3 and 1 elements", VECTOR, VECTOR[:1])],
    ),
    "einsum": product(
        np.einsum,
        [call("ij,jk->ik", [3, 4], [4, 2]), call("ij,jk", [3, 4], [4, 2]), call("ba", [2, 3]),
         call("Ba,c", [2, 3], [2]),
         call("ii", [3, 3]), call("ii->i", [3, 3]), call("iji->j", [3, 2, 3]), call("iii->i", [2, 2, 2]),
         call("ij->", [2, 3]), call("i,i", [4], [4]), call("i,j->ji", [2], [3]), call(",i->i", [], [3]), call("", []),
         call("ij,ij->ij", [2, 3], [1, 3]), call("ij,jk->ik", [2, 1], [3, 2]), call("ij,kl->i", [2, 3], [2, 2]),
         call("bhqd, bhkd -> bhqk", [2, 2, 3, 4], [2, 2, 5, 4]), call("...ij,...jk", [2, 1, 3, 4], [3, 4, 2]),
         call("i...,i...->...", [3, 2], [3, 4, 2]), call("i...j->j...", [2, 3, 4]),
         call("ij,jk,kl->il", [2, 3], [3, 4], [4, 2]), call("i,i,i->", [4], [4], [4]),
         call("ij,jk->ik", [2, 0], [0, 3]), call("ij,jk->ik", [0, 2], [2, 3])],
        [refuses(Invalid, "needs a term for each of 1 operands", "i,j", VECTOR),
         refuses(Invalid, "does not fit an operand of 2 dims", "i", MATRIX),
         refuses(Invalid, "only letters", "i1", MATRIX), refuses(Invalid, "distinct dims", "i->ii", VECTOR),
         refuses(Invalid, "distinct dims", "i->j", VECTOR), refuses(Invalid, "differ in size", "ii", MATRIX),
         refuses(Invalid, "do not broadcast", "ij,jk", MATRIX, MATRIX)],
    ),
}
