"""Each op's samples and gradient cases: what is explained is what a run does."""

import functools
import itertools

import numpy as np
import pytest

import tensord as td
from tensord.spec import dtypes
from tests.ops.harness import Failures, as_list, chosen_samples, draw_for, main_dtype
from tests.ops.records import RECORDS
from tests.service.autograd.cases import cases_by_op
from tests.service.modes.masked.test_every_op import NAMES as MASKABLE_OPS
from tests.support.explanations import Inputs, assert_as_the_run, measured_service
from tests.support.sampling import some

both_ways = pytest.mark.parametrize("is_symbolic", [False, True], ids=["concrete", "symbolic"])


@pytest.fixture(scope="module")
def usage():
    with measured_service() as found:
        yield found


def function_of(name):
    return RECORDS[name].function or functools.reduce(getattr, name.split("."), td)


def check(usage, name, sample, inputs, prepare, layouts=True):
    args, kwargs = sample.map(prepare)
    try:
        tensors = as_list(function_of(name)(*args, **kwargs))
    except td.InvalidArgumentError as error:
        if name == "unstack" and "is symbolic" in str(error):  # the number of its results must be known
            return
        raise
    if tensors:
        explained, real = assert_as_the_run(usage, tensors, inputs, layouts=layouts)
        assert explained is None or explained >= real, f"the peak is {real}, and not {explained}"


@pytest.mark.sampled(60)
@both_ways
@pytest.mark.parametrize("name", RECORDS)
def test_shapes_dtypes_layouts_keys_casts_and_memory_are_the_real_ones(usage, name, is_symbolic):
    failures = Failures(name)
    for number, sample in enumerate(some(chosen_samples(name), 4, in_full_pass=16)):
        inputs = Inputs(is_symbolic)
        prepare = (lambda x, new=inputs: new(x.T).T) if number % 2 else inputs
        is_undecided = name == "reshape" and is_symbolic and number % 2  # The sizes decide between a view and a copy.
        with failures.of(sample):
            check(usage, name, sample, inputs, prepare, layouts=not is_undecided)
    failures.report()


@pytest.mark.sampled(40)
@pytest.mark.parametrize("name", MASKABLE_OPS)
def test_with_missing_values(usage, name):
    failures = Failures(name)
    for sample in itertools.islice(RECORDS[name].samples(draw_for(name), main_dtype(name)), 1):
        inputs = Inputs(True)

        def masked(x, new=inputs):
            return new(x if new.arrays else np.ma.array(x, mask=np.zeros(x.shape, bool), shrink=False))

        with failures.of(sample):
            try:
                check(usage, name, sample, inputs, masked)
            except td.MissingKernelError as error:
                assert "has no rule for" in str(error)  # noqa: PT017
    failures.report()


@pytest.mark.sampled(20)
@both_ways
@pytest.mark.parametrize("op", cases_by_op())
def test_first_and_second_gradients(usage, op, is_symbolic):
    failures = Failures(op)
    for case, order in itertools.product(some(cases_by_op()[op], 1, in_full_pass=3), (1, 2)):
        inputs, variables = Inputs(is_symbolic), []
        case.sample.map(lambda x, found=variables: found.append(x) if dtypes.is_inexact(x.dtype) else None)

        def loss(parts, case=case, inputs=inputs):
            left = iter(parts)

            def tensor(array):
                unit = 1j if array.dtype.kind == "c" else 1
                return next(left) * unit if dtypes.is_inexact(array.dtype) else inputs(array)

            args, kwargs = case.sample.map(tensor)
            results = [y for y in as_list(case.ours(*args, **kwargs)) if dtypes.is_inexact(y.dtype)]
            return sum([(y * y).real.sum() for y in results], td.zeros(()))

        def slope(parts, loss=loss):
            return sum([(g * g).sum() for g in td.grad(loss)(parts)])

        with failures.of(case.sample):
            try:
                slopes = td.grad(loss if order == 1 else slope)([inputs(x.real) for x in variables])
            except td.InvalidArgumentError as error:
                if op == "unstack" and "is symbolic" in str(error):
                    continue
                raise
            explained, real = assert_as_the_run(usage, slopes, inputs, layouts=False)
            assert explained is None or explained >= real, f"order {order}: the peak is {real}, and not {explained}"
    failures.report()


@pytest.mark.parametrize("size", [3, 600])
def test_operands_of_two_layouts_give_the_same_one_at_every_size(usage, size):
    inputs, x = Inputs(True), np.ones((size, size + 1))
    rows, columns = inputs(x), inputs(x.T).T
    assert_as_the_run(usage, [columns + rows, columns + columns, columns + rows[0], rows + columns], inputs)


@pytest.mark.sampled(6)
@both_ways
@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("axes", [(1, 0, 2, 3, 4), (2, 0, 1, 4, 3), (4, 3, 2, 1, 0), (3, 1, 4, 2, 0)], ids=str)
def test_a_stack_of_matrices_lies_as_its_operands_do(usage, axes, dtype, is_symbolic):
    inputs, x = Inputs(is_symbolic), np.tile(np.eye(3, dtype=dtype), (2, 4, 5, 1, 1))
    rows, turned = inputs(x), td.permute_dims(inputs(x.transpose(axes)), tuple(np.argsort(axes).tolist()))
    names = ("inv", "det", "slogdet", "eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals")
    results = [y for name in names for y in as_list(getattr(td.linalg, name)(turned))]
    for other in (turned, rows, rows[0, 0, 0], rows[0, 0], rows[:, :1], turned[0]):
        results += [op(*pair) for op in (td.matmul, td.linalg.solve) for pair in ((turned, other), (other, turned))]
    vector = rows[0, 0, 0, 0]
    assert_as_the_run(usage, [*results, turned @ vector, vector @ turned, td.linalg.solve(turned, vector)], inputs)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(8))
def test_operands_that_disagree_on_the_order_of_dims_give_numpys(usage, seed):
    random, inputs, results = np.random.default_rng(seed), Inputs(seed % 2), []

    def shuffled():
        axes = random.permutation(4)
        x = inputs(np.ones(np.where(random.random(4) < 0.3, 1, (2, 3, 4, 5))[axes]))
        return td.permute_dims(x, tuple(np.argsort(axes).tolist()))

    for _ in range(8):
        a, b = shuffled(), shuffled()
        results += [a + b, td.where(a > 0, a, b), td.sum(a * b, axis=1), td.stack([a + b, b + a], axis=2)]
    assert_as_the_run(usage, results, inputs)
