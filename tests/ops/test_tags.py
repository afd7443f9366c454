"""Each tag is checked against what the op's reference does with the op's samples, or against its signature."""

import numpy as np
import pytest

import tensord as td
from tensord.spec.ops import OPS
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.ops.tags import Tag
from tensord.spec.tensor import DependsOnData, TensorType
from tests.ops.harness import as_list, draw_for, first_sample, main_dtype
from tests.ops.records import RECORDS


def tagged(tag):
    return [name for name, op in OPS.items() if tag in op.tags]


def taking(*parameters):
    return [name for name, op in OPS.items() if op.parameters.keys() >= set(parameters)]


def reference(name, *args, **kwargs):
    with np.errstate(all="ignore"):
        return [np.asarray(result) for result in as_list(RECORDS[name].reference(*args, **kwargs))]


def test_every_tag_is_declared_by_some_op():
    assert {tag for op in OPS.values() for tag in op.tags} == set(Tag)


@pytest.mark.parametrize("name", tagged(Tag.POINTWISE))
def test_a_pointwise_op_commutes_with_taking_some_of_its_operands_elements(name):
    sample = first_sample(name)
    [whole] = reference(name, *sample.args, **sample.kwargs)
    chosen = draw_for(name).rng.permutation(whole.size)[: whole.size // 2]
    part = sample.map(lambda x: np.broadcast_to(x, whole.shape).ravel()[chosen])
    assert len(chosen)
    np.testing.assert_allclose(reference(name, *part.args, **part.kwargs)[0], whole.ravel()[chosen], rtol=1e-6)


def test_every_op_with_the_elementwise_rule_is_pointwise():
    assert {name for name, op in OPS.items() if isinstance(op.rule, Elementwise)} <= set(tagged(Tag.POINTWISE))


def test_the_ops_that_take_an_axis_and_keepdims_are_the_reductions():
    assert tagged(Tag.REDUCTION) == taking("axis", "keepdims")


@pytest.mark.parametrize("name", tagged(Tag.SPLITTABLE))
def test_a_splittable_reduction_of_its_parts_results_is_the_whole_result(name):
    def reduced(x):
        [result] = reference(name, x)
        return x[result] if Tag.SELECTS_INDEX in OPS[name].tags else result

    for x in np.array([[3.0, 1.5, 4.0, 0.5, 9.0], [0.0, 0.0, 2.0, -1.0, 5.0]]):
        assert reduced(np.array([reduced(x[:2]), reduced(x[2:])])) == reduced(x)


@pytest.mark.parametrize("name", tagged(Tag.SCAN))
def test_a_scan_of_a_prefix_is_the_prefix_of_the_scan(name):
    x = np.array([3.0, 1.0, 4.0, 0.5, 9.0])
    along = (0,) if "dim" in OPS[name].parameters else ()
    for whole, prefix in zip(reference(name, x, *along), reference(name, x[:3], *along), strict=True):
        np.testing.assert_array_equal(whole[:3], prefix)


def test_every_op_with_a_carry_is_a_scan_or_a_recurrence():
    assert set(taking("carry")) <= {*tagged(Tag.SCAN), *tagged(Tag.RECURRENCE)}


@pytest.mark.parametrize("name", tagged(Tag.WINDOW))
def test_a_window_forgets_what_has_left_it(name):
    last = [reference(name, np.array([first, 1.0, 4.0, 0.5]), 3, 0)[0][-1] for first in (-50.0, 50.0)]
    assert last[0] == last[1]


@pytest.mark.parametrize("name", tagged(Tag.RECURRENCE))
def test_a_recurrence_of_a_prefix_is_the_prefix_of_the_recurrence(name):
    sample = first_sample(name)
    prefix = sample.map(lambda x: x[:3])
    [whole], [start] = (reference(name, *call.args, **call.kwargs) for call in (sample, prefix))
    np.testing.assert_array_equal(whole[:3], start)


def test_the_ops_that_select_an_index_are_the_reductions_scans_and_windows_whose_last_result_is_one():
    x, found = np.array([3.5, 1.5, 4.5, 0.5, 9.5]), []
    for name in {*tagged(Tag.REDUCTION), *tagged(Tag.SCAN), *tagged(Tag.WINDOW)}:
        settings = {key: value for key, value in (("window", len(x)), ("dim", 0)) if key in OPS[name].parameters}
        last = reference(name, x, **settings)[-1]
        if last.dtype == np.int64 and last.ravel()[-1] in (x.argmin(), x.argmax()):
            found.append(name)
    assert set(found) == set(tagged(Tag.SELECTS_INDEX))


@pytest.mark.parametrize("name", tagged(Tag.KEEPS_POSITIONS))
def test_reversing_the_operands_reverses_a_result_that_keeps_their_positions(name):
    sample = first_sample(name)
    flipped = sample.map(np.flip)
    [result], [mirrored] = (reference(name, *call.args, **call.kwargs) for call in (sample, flipped))
    np.testing.assert_allclose(np.flip(mirrored), result, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", tagged(Tag.VIEW))
def test_a_view_shares_memory_with_its_operand_in_numpy(name):
    def shares_memory(sample):
        operands = []
        sample.map(operands.append)
        results = reference(name, *sample.args, **sample.kwargs)
        return any(np.shares_memory(result, operand) for result in results for operand in operands)

    assert any(map(shares_memory, RECORDS[name].samples(draw_for(name), np.dtype("complex128"))))


@pytest.mark.parametrize("name", tagged(Tag.CONVERSION))
def test_a_conversion_keeps_the_values(name, service):
    arguments = {**OPS[name].example, "x": np.array([3.0, 1.0, 2.0])}
    assert service.call(name, **arguments).tolist() == [3, 1, 2]


def test_the_ops_that_take_a_seed_are_the_random_ones_and_the_host_generates_the_public_ones():
    assert tagged(Tag.RANDOM) == taking("seed")
    assert (
        set(tagged(Tag.RANDOM)) - set(tagged(Tag.INTERNAL))
        <= set(tagged(Tag.HOST_GENERATED))
        <= set(tagged(Tag.FACTORY))
    )


def test_the_ops_that_take_a_device_are_the_factories_and_the_conversions():
    assert set(tagged(Tag.FACTORY)) == set(taking("device")) - set(tagged(Tag.CONVERSION))


def _has_unknown_shape(op, sample):
    given = op.signature.bind(*sample.args, **sample.kwargs).arguments
    arguments = op.convert(op.complete(given), lambda x: TensorType(np.shape(x), np.asarray(x).dtype))
    return any(type(result) is DependsOnData for result in op.infer(arguments))


def test_the_primitives_whose_rules_leave_a_shape_open_are_tagged():
    found = [
        name
        for name, op in OPS.items()
        if not op.is_composite
        and Tag.AUTOGRAD not in op.tags
        and any(_has_unknown_shape(op, sample) for sample in RECORDS[name].samples(draw_for(name), main_dtype(name)))
    ]
    assert found == tagged(Tag.DATA_DEPENDENT_SHAPE)


@pytest.mark.parametrize("name", tagged(Tag.EXACT_COMPARISON))
def test_an_exact_comparison_tells_apart_numbers_that_round_to_the_same_float(name, service):
    def compare(whole):
        return service.call(name, x1=np.array([2.0**53]), x2=np.array([whole])).tolist()

    assert compare(2**53 + 1) == compare(2**54)
    assert compare(2**53 - 1) == compare(0)


@pytest.mark.parametrize(
    ("tag", "given", "wanted"), [(Tag.AUTOCAST_LOW, "float32", "float16"), (Tag.AUTOCAST_FLOAT32, "float16", "float32")]
)
def test_autocast_gives_a_tagged_op_its_precision(tag, given, wanted, service):
    for name in tagged(tag):
        args, kwargs = first_sample(name).map(lambda x: td.asarray(x.astype(given)))
        with td.mode("autocast", dtype="float16"):
            assert OPS[name].function(*args, **kwargs).dtype == wanted, name
