"""Seeded data with missing values, and a comparison of what is visible."""

import numpy as np


def random_masked(shape, dtype="float64", seed=0, share=0.4):
    """Return a masked array of small values with many ties.

    Its first row and first column are missing. Extreme values lie under the mask, so that using one shows.
    """
    rng = np.random.default_rng(seed)
    data, mask = rng.choice([-2, -1, 1, 2, 3], shape).astype(dtype), rng.random(shape) < share
    mask[0] = mask[..., 0] = True
    wild = [np.nan, np.inf, -np.inf, 0, 99] if data.dtype.kind == "f" else [-99, 0, 99]
    data[mask] = rng.choice(wild, mask.sum())
    return np.ma.array(data, mask=mask)


def as_nan(x):
    return np.where(np.ma.getmaskarray(x), np.nan, np.asarray(x))


def assert_same(got, expected, rtol=1e-12):
    """Compare masks and visible values. `expected` is a masked array, or has NaN where a value is missing."""
    if not np.ma.isMaskedArray(expected):
        expected = np.ma.array(expected, mask=np.isnan(np.asarray(expected, float)))
    np.testing.assert_array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(expected), strict=True)
    np.testing.assert_allclose(np.ma.compressed(got), expected.compressed(), rtol=rtol, atol=rtol)
