"""Symbolic shape metadata, and slices, against their concrete values at every size from 0 up."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord.spec.sizes import slice_span
from tensord.spec.symbolic.parser import evaluate
from tensord.spec.symbolic.values import symbol
from tensord_service.shapes.meta import FLAGS, ShapeMeta
from tests.service.shapes.test_meta import derived, pytorch
from tests.support.expressions import python

POINTS = [dict(zip("ABC", point, strict=True)) for point in itertools.product([0, 1, 2, 3, 5], repeat=3)]


@st.composite
def layouts(draw):
    """As text. Packed in some order, often a channels-last one, and then disturbed."""
    rank = draw(st.sampled_from([0, 1, 2, 3, 4, 4, 4, 5, 5]))
    size = st.sampled_from(["A", "B", "C", "A", "B", "C", "1", "1", "3", "0", "A + 1", "B // 2", "max(C - 1, 0)"])
    sizes = draw(st.lists(size, min_size=rank, max_size=rank))
    usual = [tuple(reversed(range(rank))), *([(1, *range(rank - 1, 1, -1), 0)] if rank > 2 else [])]
    grown, strides, step = draw(st.sampled_from(["({})", "max({}, 1)"])), [""] * rank, "1"
    for dim in draw(st.sampled_from(usual) | st.permutations(range(rank))):
        strides[dim] = draw(st.sampled_from([step] * 12 + ["0", "1", "C", f"2*({step})", f"({step} + 1)"]))
        step = f"{strides[dim]}*{grown.format(sizes[dim])}"
    return sizes, strides


@settings(max_examples=settings().max_examples // 2)
@given(layouts())
def test_the_seven_values_equal_the_concrete_ones_and_pytorchs(layout):
    meta = ShapeMeta(*[tuple(evaluate(text, symbol) for text in part) for part in layout], symbol("C"))
    answers = {name: python(value) for name, value in derived(meta).items()}
    texts = [[python(text) for text in part] for part in layout]
    for point in POINTS:
        sizes, strides = (tuple(text(point) for text in part) for part in texts)
        found = {name: answer(point) for name, answer in answers.items()}
        assert found == derived(ShapeMeta(sizes, strides)), point
        assert point["A"] > 1 or found == pytorch(sizes, strides), point


def test_the_usual_layouts_have_plain_answers():
    b, h, w = map(symbol, "BHW")
    rows = derived(ShapeMeta((b, 3, h, w), (3 * h * w, h * w, w, 1)))
    assert {name: str(value) for name, value in rows.items()} == {
        **dict.fromkeys(FLAGS, "False"),
        "numel": "3*B*H*W",
        "is_contiguous": "True",
        "is_channels_last_contiguous": "H == 1 and W == 1",
        "is_non_overlapping_and_dense": "True",
    }
    assert ShapeMeta((w, b, h), (1, h * w, w)).is_non_overlapping_and_dense is True
    assert str(ShapeMeta((b,), (2,)).is_contiguous) == "B <= 1"


@pytest.mark.parametrize("flag", FLAGS)
def test_an_assumption_may_be_symbolic(flag):
    meta = ShapeMeta((symbol("A"), 2), (symbol("B"), 1))
    getattr(meta, flag.replace("is_", "assume_", 1))(symbol("A") > 4)
    assert str(getattr(meta, flag)) == "A >= 5"


def test_an_assumption_reaches_the_values_derived_from_it():
    meta = ShapeMeta((3, 2), (7, 7))
    meta.assume_contiguous(symbol("A") > 4)
    assert str(meta.is_non_overlapping_and_dense) == "A >= 5"


@pytest.mark.parametrize("step", [None, 2, -1, -3])
def test_a_slice_takes_what_pythons_takes(step):
    for ends in itertools.product(["None", "0", "2", "-1", "-3", "B", "-B", "B - C"], repeat=2):
        bounds = [None if end == "None" else evaluate(end, symbol) for end in ends]
        start, length = map(python, slice_span(slice(*bounds, step), symbol("A")))
        concrete = python(f"({ends[0]}, {ends[1]}, {step})")
        for point in POINTS:
            taken = range(point["A"])[slice(*concrete(point))]
            assert (length(point), taken and start(point)) == (len(taken), taken and taken.start), (ends, point)
