"""Shape metadata, against PyTorch's."""

import copy
import itertools
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensord_service.shapes import layouts
from tensord_service.shapes.meta import FLAGS, ShapeMeta

DERIVED = ("numel", *FLAGS)


def pytorch(sizes, strides):
    tensor = torch.empty_strided(sizes, strides, device="meta")
    return {
        "numel": tensor.numel(),
        "is_contiguous": tensor.is_contiguous(),
        "is_channels_last_contiguous": tensor.is_contiguous(memory_format=torch.channels_last),
        "is_channels_last_3d_contiguous": tensor.is_contiguous(memory_format=torch.channels_last_3d),
        "is_channels_last": torch.ops.aten.is_strides_like_format(tensor, torch.channels_last),
        "is_channels_last_3d": torch.ops.aten.is_strides_like_format(tensor, torch.channels_last_3d),
        "is_non_overlapping_and_dense": torch.ops.aten.is_non_overlapping_and_dense(tensor),
    }


def derived(meta):
    return {name: getattr(meta, name) for name in DERIVED}


def known(meta):
    return {name for name in DERIVED if meta.has(name)}


@st.composite
def sizes_and_strides(draw):
    """Packed in some order, often a channels-last one, and then disturbed."""
    rank = draw(st.sampled_from([0, 1, 2, 3, 4, 4, 4, 5, 5, 5, 6]))
    sizes = draw(st.lists(st.sampled_from([0, 1, 1, 1, 2, 2, 3, 4]), min_size=rank, max_size=rank))
    usual = [tuple(reversed(range(rank))), *([(1, *range(rank - 1, 1, -1), 0)] if rank > 2 else [])]
    order = draw(st.sampled_from(usual) | st.permutations(range(rank)))
    strides, step = [0] * rank, 1
    for dim in order:
        strides[dim] = draw(st.sampled_from([step] * 12 + [0, 1, 2 * step, step + 1]))
        step = max(strides[dim], 1) * max(sizes[dim], 1)
    return tuple(sizes), tuple(strides)


@given(st.lists(sizes_and_strides(), min_size=10, max_size=10))
def test_the_derived_values_equal_pytorchs(cases):
    for sizes, strides in cases:
        assert derived(ShapeMeta(sizes, strides)) == pytorch(sizes, strides)


@pytest.mark.parametrize("rank", [3, 4, pytest.param(5, marks=pytest.mark.full)])
def test_every_small_layout_equals_pytorchs(rank):
    for sizes, strides in itertools.product(
        itertools.product([0, 1, 2], repeat=rank), itertools.product([0, 1, 2, 4], repeat=rank)
    ):
        assert derived(ShapeMeta(sizes, strides)) == pytorch(sizes, strides), (sizes, strides)


def test_the_default_is_an_empty_vector():
    meta = ShapeMeta()
    assert (meta.sizes, meta.strides, meta.storage_offset, meta.strides_valid) == ((0,), (1,), 0, True)


def test_a_flipped_tensor_is_not_dense():
    assert not ShapeMeta((3, 2), (-2, 1)).is_non_overlapping_and_dense


@pytest.mark.parametrize("rank", range(7))
def test_without_valid_strides_the_six_flags_are_false(rank):
    assert derived(ShapeMeta((1,) * rank, (1,) * rank, strides_valid=False)) == {
        "numel": 1,
        **dict.fromkeys(FLAGS, False),
    }


@pytest.mark.parametrize("name", DERIVED)
def test_a_value_is_computed_on_first_use_and_then_kept(name):
    meta = ShapeMeta((2, 3, 4, 5), (60, 1, 15, 3))
    assert known(meta) == set()
    first = getattr(meta, name)
    assert meta.has(name)
    meta.sizes, meta.strides = (7,), (1,)
    assert getattr(meta, name) == first


def test_each_refresh_forgets_its_own_values():
    meta = ShapeMeta((2, 3), (3, 1))
    derived(meta)
    meta.sizes = (2, 2)
    meta.refresh_numel()
    assert known(meta) == set(FLAGS)
    assert meta.numel == 4
    meta.refresh_contiguous()
    assert known(meta) == {"numel"}
    assert not meta.is_contiguous


@pytest.mark.parametrize("flag", FLAGS)
def test_an_assumption_sets_its_own_flag_and_no_other(flag):
    meta = ShapeMeta((2, 2), (7, 7))
    assume = getattr(meta, flag.replace("is_", "assume_", 1))
    assume()
    assert known(meta) == {flag}
    assert getattr(meta, flag) is True
    assume(False)
    assert known(meta) == {flag}
    assert getattr(meta, flag) is False


def test_a_copy_takes_the_cache_along_and_is_then_independent():
    meta = ShapeMeta((2, 2), (7, 7), 5)
    meta.assume_contiguous()
    twin = copy.copy(meta)
    assert (twin.sizes, twin.strides, twin.storage_offset, known(twin)) == ((2, 2), (7, 7), 5, {"is_contiguous"})
    twin.assume_contiguous(False)
    assert twin.numel == 4
    assert meta.is_contiguous
    assert known(meta) == {"is_contiguous"}


def test_a_computed_value_never_replaces_one_set_meanwhile(monkeypatch):
    meta, computing, seen = ShapeMeta((2, 2), (2, 1)), threading.Barrier(9, timeout=30), []

    def slow(*_):
        computing.wait()
        computing.wait()
        return True

    monkeypatch.setattr(layouts, "is_packed", slow)
    readers = [threading.Thread(target=lambda: seen.append(meta.is_contiguous)) for _ in range(8)]
    for reader in readers:
        reader.start()
    computing.wait()
    meta.assume_contiguous(False)
    computing.wait()
    for reader in readers:
        reader.join()
    assert seen == [False] * 8
