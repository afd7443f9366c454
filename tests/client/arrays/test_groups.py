"""Columns of labels as the `by` of an op. The reference is pandas' `groupby`."""

import asyncio

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_series_equal

import tensord as td

pytestmark = pytest.mark.usefixtures("service")

RNG = np.random.default_rng(0)
PRICE = pd.Series(np.where(RNG.random(60) < 0.1, np.nan, RNG.normal(size=60)), RNG.permutation(60), name="price")
CODES = RNG.integers(0, 4, 60)
TICKERS = [("a", "b", "c", None)[code] for code in CODES]
DAYS = np.array(["2024-01-01", "2024-01-02", "2024-01-03", "NaT"], "datetime64[s]")[CODES]
NUMBERS = [(2**53, 2**53 + 1, -1, None)[code] for code in CODES]
GROUPED = PRICE.groupby(np.array(TICKERS, object))
COLUMNS = {
    "list": TICKERS,
    "list of numbers": NUMBERS,
    "tuple of floats": tuple(np.where(CODES == 3, np.nan, CODES / 2).tolist()),
    "masked strings": np.ma.array(np.array(TICKERS, str), mask=CODES == 3),
    "datetime64": DAYS,
    "pandas strings": pd.Series(TICKERS),
    "pandas categories": pd.Categorical(NUMBERS, [-1, 2**53 + 1, 2**53], ordered=True),
    "pandas integers": pd.Series(NUMBERS, dtype="Int64"),
    "pandas index": pd.DatetimeIndex(DAYS),
    "pandas frame": pd.DataFrame({"ticker": TICKERS, "odd": CODES % 2}),
    "polars strings": pl.Series(TICKERS),
    "polars integers": pl.Series(NUMBERS),
    "arrow strings": pa.array(TICKERS),
    "arrow dates": pa.chunked_array([DAYS[:9], DAYS[9:]]),
}


def assert_equal(result, expected):
    assert_series_equal(td.to_frame(result, like=PRICE), expected)


@pytest.mark.parametrize("by", COLUMNS.values(), ids=COLUMNS)
def test_a_column_of_labels_groups_as_in_pandas(service, by):
    assert_equal(td.cumsum(PRICE, 0, by=by), GROUPED.cumsum())
    assert_equal(service.call("cummin", x=PRICE, dim=0, by=by).values, GROUPED.cummin())


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("op", "settings", "reference"),
    [
        ("cumprod", {}, lambda group: group.cumprod()),
        ("rolling_mean", {"window": 3, "min_periods": 2}, lambda group: group.rolling(3, 2).mean()),
        ("ewm_std", {"span": 4}, lambda group: group.ewm(span=4).std()),
        ("forward_fill", {}, lambda group: group.ffill()),
    ],
)
def test_each_family_of_ops_takes_labels(url, op, settings, reference):
    async def call():
        async with td.connect_async(url) as other:
            return await other.call(op, x=PRICE, dim=0, by=TICKERS, **settings)

    for result in (getattr(td, op)(PRICE, dim=0, by=TICKERS, **settings), asyncio.run(call())):
        assert_equal(result, GROUPED.transform(reference))


def test_a_tensor_of_keys_is_not_downloaded(programs):
    result = td.cumsum(PRICE, 0, by=td.asarray(NUMBERS) + 1)
    assert not programs
    assert_equal(result, GROUPED.cumsum())


def test_a_mistaken_by_says_what_is_wrong(service):
    for call in (lambda by: td.cumsum(PRICE, 0, by=by), lambda by: service.call("cumsum", x=PRICE, dim=0, by=by)):
        with pytest.raises(td.InvalidArgumentError, match=r"cumsum: by: .* not its name; write frame\['ticker'\]"):
            call("ticker")
        with pytest.raises(td.DTypeError, match="pass them as a data frame"):
            call([pd.Series(TICKERS), pd.Series(DAYS)])
        with pytest.raises(td.InvalidArgumentError, match=r"by has shape \(59,\)"):
            call(TICKERS[1:])
