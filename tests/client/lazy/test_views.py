"""Views and writes, beside NumPy."""

import copy
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tensord._lazy import batches, graph, reader, views


def random_key(rng, shape):
    key = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        if rng.random() < 0.1:
            key.append(None)
        if size and rng.random() < 0.25:
            key.append(int(rng.integers(-size, size)))
        else:
            bounds = [None if rng.random() < 0.7 else int(rng.integers(-size - 1, size + 2)) for _ in range(2)]
            key.append(slice(*bounds, int(rng.choice([1, 1, 1, -1, -1, 2, -2]))))
    return (*key, ...) if rng.random() < 0.5 else tuple(key)


def random_shape(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [0, 2])))
        size //= shape[-1] or 1
    return (*shape, size)


def random_view(rng, a):
    """A function of a namespace and an array."""
    key, shape, order = random_key(rng, a.shape), random_shape(rng, a.size), rng.permutation(a.ndim).tolist()
    offset = int(rng.integers(-1, 2))
    choices = [
        *[lambda xp, x: x[key]] * 4,
        *[lambda xp, x: xp.reshape(x, shape)] * 3,
        *[lambda xp, x: xp.permute_dims(x, order)] * 2,
        lambda xp, x: x.T,
        lambda xp, x: x.squeeze(),
        lambda xp, x: x.ravel(),
        lambda xp, x: x.copy(),
    ]
    if a.ndim:
        choices += [lambda xp, x: xp.flip(x, axis=-1), lambda xp, x: xp.moveaxis(x, 0, -1)]
    if a.ndim < 4:
        choices += [lambda xp, x: xp.expand_dims(x, axis=0)]
    if a.ndim > 1 and rng.random() < 0.2:
        choices += [lambda xp, x: xp.linalg.diagonal(x, offset=offset), lambda xp, x: xp.broadcast_to(x, (2, *a.shape))]
    if a.dtype == complex and rng.random() < 0.3:
        choices += [lambda xp, x: xp.real(x), lambda xp, x: xp.imag(x)]
    return choices[rng.integers(len(choices))]


def random_write(rng, a, other):
    """A function of an array, and of another that may overlap it."""
    key, number, mask = random_key(rng, a.shape), int(rng.integers(100)), rng.random(a.shape) < 0.5
    data = rng.integers(100, size=np.shape(a[key]))
    choices = [
        lambda x, y: operator.setitem(x, key, number),
        lambda x, y: operator.setitem(x, key, data),
        lambda x, y: operator.setitem(x, key, operator.iadd(x[key], 1)),
        lambda x, y: operator.setitem(x, mask, number),
        lambda x, y: operator.isub(x, number),
    ]
    if a.ndim and len(a):
        rows = rng.permutation(len(a))[:2]
        choices += [lambda x, y: operator.setitem(x, rows, number), lambda x, y: operator.iadd(x, x[::-1])]
    if other.size == a.size and other.dtype == a.dtype:
        choices += [lambda x, y: operator.setitem(x, ..., y.reshape(a.shape).copy())] * 2
    return choices[rng.integers(len(choices))]


@given(st.integers(0, 2**32), st.sampled_from([2, views.MAX_CHAIN]), st.sampled_from([64, graph.SMALL_BYTES]))
def test_any_sequence_of_views_writes_and_reads_agrees_with_numpy(service, seed, longest_chain, small):
    rng = np.random.default_rng(seed)
    shape = [(24,), (4, 6), (2, 3, 4), (16, 12, 12)][rng.integers(4)]
    first = np.arange(np.prod(shape)).reshape(shape) * (1 + 1000j if rng.random() < 0.3 else 1.0)
    pairs = [(first, td.asarray(first))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "MAX_CHAIN", longest_chain)
        for module in (batches, reader):
            patch.setattr(module, "SMALL_BYTES", small)
        for _ in range(40):
            a, x = pairs[-1] if rng.random() < 0.5 else pairs[rng.integers(len(pairs))]
            action = rng.random()
            if action < 0.5:
                view = random_view(rng, a)
                expected, found = view(np, a), view(td, x)
                pairs.append((np.array(expected), found[...]) if np.isscalar(expected) else (expected, found))
            elif action < 0.85:
                b, y = pairs[rng.integers(len(pairs))]
                write = random_write(rng, a, b)
                if a.flags.writeable:
                    write(a, b)
                    write(x, y)
                elif a.size:
                    with pytest.raises(td.InvalidArgumentError, match="cannot be written"):
                        write(x, y)
            elif action < 0.95:
                np.testing.assert_array_equal(x.numpy(), a, strict=True)
            elif len(pairs) > 1:
                del pairs[rng.integers(len(pairs))]
        for a, x in pairs:
            np.testing.assert_array_equal(x.numpy(), a, strict=True)
            np.testing.assert_array_equal((x * 1).numpy(), a, strict=True)


def test_an_element_is_a_copy_so_a_swap_works(service):
    x = td.arange(3)
    x[0], x[2] = x[2], x[0]
    first = x[0]
    first += 10
    assert (x.tolist(), int(first)) == ([2, 1, 0], 12)


def pick_rows(xp, x):
    x[xp.argmax(x[:, 0])][0] = -1
    for position in xp.arange(2):
        x[..., position][1:] *= 10


def ravel_a_column(xp, x):
    x[:, 0].ravel()[:] = -1
    x[1:].ravel()[1] = -2


def arrange_by_arrays(xp, x):
    x.reshape(xp.asarray([4, 3])).transpose(np.argsort([1, 0]))[0] = -1


@pytest.mark.parametrize("write", [pick_rows, ravel_a_column, arrange_by_arrays])
def test_a_write_reaches_the_base_just_where_numpys_does(service, write):
    expected = np.arange(12).reshape(3, 4)
    x = td.asarray(expected)
    write(np, expected)
    write(td, x)
    np.testing.assert_array_equal(x, expected)


def test_a_0d_index_is_checked_and_takes_a_request_only_for_a_view(service, programs):
    x = td.arange(6).reshape(3, 2)
    position = td.argmax(x[:, 0])
    element, row = x[position, 1], td.take(x, position, axis=0)
    assert programs == []
    assert (element.item(), row.tolist(), x[position].tolist()) == (5, [4, 5], [4, 5])
    with pytest.raises(IndexError, match="index 3 is out of range for dim 0"):
        x[position + 1]


def test_a_result_keeps_the_value_that_its_operand_had_then(service):
    x = td.zeros(3)
    before, twin, same = x + 1, copy.deepcopy(x), td.asarray(x)
    x[1:] = 5
    assert (before.tolist(), twin.tolist(), same.tolist()) == ([1, 1, 1], [0, 0, 0], [0, 5, 5])


def test_a_reshape_that_must_copy_says_so_when_asked_not_to(service):
    x = td.zeros((2, 3))
    with pytest.raises(ValueError, match="without a copy"):
        td.reshape(x.T, (6,), copy=False)
    td.reshape(x, (6,), copy=True)[:] = 1
    assert not x.any()


def test_an_in_place_op_keeps_shape_and_kind(service):
    x, counts = td.ones(2, dtype=td.float32), td.arange(2)
    x += td.ones(2)
    assert (x.dtype, x.tolist()) == (td.float32, [2, 2])
    with pytest.raises(td.DTypeError, match="divide: the result is float64, so it cannot be written to int64"):
        counts /= 2
    with pytest.raises(td.InvalidArgumentError, match=r"shape \(3, 2\)"):
        x += td.ones((3, 1))


def test_a_loop_of_views_stays_short_and_still_writes_through(service, programs):
    base = td.zeros((2001, 3, 2))
    queue = turned = base
    for _ in range(2000):
        queue, turned = queue[1:], turned.T
    queue[...] = 1
    turned[0, 1, 0] = 2
    assert (base[-1].sum().item(), base[0, 1, 0].item(), base.sum().item()) == (6, 2, 8)
    assert sum(len(program.steps) for program in programs) < 100
