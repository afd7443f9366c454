"""Arrays with missing values on their way through the SDK. What ops do with them is in tests/service/modes/masked."""

import pickle

import numpy as np
import pytest

import tensord as td

MASKED = np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]])


@pytest.fixture(autouse=True)
def connection(url):
    with td.connect(url) as service:
        yield service


@pytest.mark.parametrize(
    "given", [MASKED, list(MASKED), [list(row) for row in MASKED], [[1, None], (3, 4)], MASKED.T.copy().T]
)
@pytest.mark.parametrize("dtype", [None, td.int8, td.bfloat16])
def test_each_way_to_write_a_missing_value(given, dtype, connection):
    x = td.asarray(given, dtype=dtype)
    assert (x.dtype, x.tolist(), (x + 1).tolist()) == (dtype or td.int64, [[1, None], [3, 4]], [[2, None], [4, 5]])
    assert connection.call("cumsum", x=given, dim=0).tolist() == [[1, None], [4, 4]]


def test_the_mask_is_a_snapshot_on_the_way_in_and_out():
    given = MASKED.copy()
    x = td.asarray(given)
    given[0, 0] = np.ma.masked
    x.numpy()[1, 1] = np.ma.masked
    assert x.tolist() == pickle.loads(pickle.dumps(x)).tolist() == [[1, None], [3, 4]]  # noqa: S301


@pytest.mark.parametrize("size", [12, 30_000])
def test_views_of_small_and_of_paged_tensors_keep_their_missing_values(size):
    given = np.ma.array(np.arange(size) * (1 + 2j), mask=np.arange(size) % 5 == 1).reshape(-1, 3)
    x = td.asarray(given) + 0
    for view in (lambda a: a.T[1, :4], lambda a: a[2], lambda a: a.imag[:3, ::-1], lambda a: a[0, 1, ...]):
        assert view(x).tolist() == view(given).tolist()
    assert (x[0, 1].tolist(), x[0, 2].item()) == (None, 2 + 4j)


def test_a_missing_value_is_shown_and_never_taken_for_a_number():
    x = td.asarray([1.5, None])
    assert (str(x), repr(x)) == ("[1.5 --]", "Tensor([1.5, --], dtype=float64, device='cpu')")
    assert str(td.concat([x] * 1000)) == "[1.5 -- 1.5 ... -- 1.5 --]"
    for read in (lambda: float(x[1]), lambda: np.asarray(x), lambda: np.from_dlpack(x)):
        with pytest.raises(td.InvalidArgumentError, match="missing"):
            read()


def test_lists_that_hold_themselves_are_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(td.InvalidArgumentError, match="nested too deeply"):
        td.asarray(loop)
