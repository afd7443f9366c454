"""XLA compiles a long elementwise op to other code than a short one, and the op records' samples are short."""

import numpy as np
import pytest

import tensord as td
from tensord.spec.ops import OPS
from tensord.spec.ops.elementwise import Elementwise
from tests.ops.harness import Failures, assert_as_the_reference
from tests.ops.records import RECORDS
from tests.ops.samples import call


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64)], ids=str)
def test_every_elementwise_op_is_right_in_full_vectors(dtype):
    operands = np.random.default_rng(0).uniform(-4, 4, (2, 1000)).astype(dtype)
    tensors, failures = [td.asarray(x) for x in operands], Failures("long")
    ops = [op for op in OPS.values() if isinstance(op.rule, Elementwise) and dtype in RECORDS[op.name].dtypes]
    results = [op.function(*tensors[: len(op.tensor_parameters)]) for op in ops]
    for op, result in zip(ops, results, strict=True):
        with failures.of(op.name):
            assert_as_the_reference(op.name, call(*operands[: len(op.tensor_parameters)]), [result.numpy()])
    failures.report()
