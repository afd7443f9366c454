"""Choose a record's samples, run them through the SDK, and collect all that is wrong."""

import functools
import zlib
from contextlib import contextmanager

import numpy as np
import pytest

import tensord as td
from tensord.spec.ops import OPS
from tests.ops.dtype_rules import FLOAT32, INT32
from tests.ops.records import RECORDS
from tests.ops.samples import Draw
from tests.support.devices import PLUG_INS, supports
from tests.support.sampling import is_exhaustive, is_full_pass, repeats_another_dtype

_QUICK_SCAN_DTYPES = ("float32", "int64")  # a scan compiles several kernels for each dtype
# The ops whose kernels against the Array API have the most code.
_INTRICATE_IN_PLUG_INS = {
    "getitem", "setitem", "scatter_add", "cummin", "sort", "unique_all", "erf", "make_complex", "astype", "add",
}  # fmt: skip
_SHOWN = 25


def draw_for(name, *more):
    return Draw(zlib.crc32(name.encode()), *more)


def main_dtype(name):
    dtypes = RECORDS[name].dtypes
    return next(dtype for dtype in (FLOAT32, INT32, *dtypes) if dtype in dtypes)


def first_sample(name):
    return next(iter(RECORDS[name].samples(draw_for(name), main_dtype(name))))


def chosen_samples(name, device="cpu"):
    """Yield the samples of an op that a device is tested with.

    The op's main dtype takes every sample, and the other dtypes share them out. An exhaustive run takes every sample
    in every dtype.
    """
    record = RECORDS[name]
    takes_all = is_exhaustive(device) and (device not in PLUG_INS or name in _INTRICATE_IN_PLUG_INS)
    for position, dtype in enumerate(record.dtypes):
        if OPS[name].family == "scans" and not is_full_pass() and dtype.name not in _QUICK_SCAN_DTYPES:
            continue

        if repeats_another_dtype(device, dtype):
            continue

        samples = list(record.samples(draw_for(name, 0, position), dtype))
        if not takes_all and dtype != main_dtype(name):
            count = 1 if device in ("xla", "cluster") else 3  # there, each costs a compilation or a graph of tasks
            start = position * count + zlib.crc32(name.encode())
            samples = [samples[(start + offset) % len(samples)] for offset in range(min(count, len(samples)))]
        yield from (sample for sample in samples if supports(device, *dtypes_in(sample)))


def dtypes_in(sample):
    """Return the dtypes of a sample's operands, and those among its other arguments."""
    dtypes = {value for value in (*sample.args, *sample.kwargs.values()) if isinstance(value, np.dtype)}
    sample.map(lambda x: dtypes.add(x.dtype))
    return dtypes


def _upload(rng, device, x):
    """A tensor with the values of `x`, which on the service is mostly a view that is not contiguous."""
    if x.size and 0 in x.strides:
        lone = x[tuple(slice(None if stride else 1) for stride in x.strides)]
        return td.broadcast_to(td.asarray(lone, device=device), x.shape)
    layout = rng.choice(["contiguous", "contiguous", "transposed", "stepped", "flipped"]) if x.ndim else "contiguous"
    if layout == "transposed":
        order = np.roll(range(x.ndim), 1)
        return td.permute_dims(td.asarray(x.transpose(order).copy(), device=device), np.argsort(order).tolist())
    if layout == "flipped":
        axis = int(rng.integers(x.ndim))
        return td.flip(td.asarray(np.flip(x, axis).copy(), device=device), axis=axis)
    if layout == "stepped":
        padded = np.full((*x.shape[:-1], 2 * x.shape[-1] + 1), 77).astype(x.dtype)
        padded = np.ma.array(padded, fill_value=x.fill_value) if np.ma.isMaskedArray(x) else padded
        padded[..., 1::2] = x
        return td.asarray(padded, device=device)[..., 1::2]
    return td.asarray(x, device=device)


def record_call(name, sample, device, rng):
    """Call the op by its public name, and give its results as a list."""
    operands = []
    args, kwargs = sample.map(lambda x: operands.append(_upload(rng, device, x)) or operands[-1])
    if not operands and "device" in OPS[name].parameters:
        kwargs = {"device": device, **kwargs}
    function = RECORDS[name].function or functools.reduce(getattr, name.split("."), td)
    return as_list(function(*args, **kwargs))


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def types_of(tensors):
    return [f"{x.dtype.name}{list(x.shape)}" for x in tensors]


def _visible(x):
    """The data under a mask is unspecified, so it is replaced by zeros."""
    return np.asarray(np.ma.filled(x, x.dtype.type(0)))


def assert_as_the_reference(name, sample, results):
    record = RECORDS[name]
    with np.errstate(all="ignore"):
        expected = [np.asanyarray(x) for x in as_list(record.reference(*sample.args, **sample.kwargs))]
        assert types_of(results) == types_of(expected), f"{types_of(results)} should be {types_of(expected)}"
        for got, wanted in zip(results, expected, strict=True):
            assert np.array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(wanted)), "the masks differ"
        record.compare([*map(_visible, results)], [*map(_visible, expected)], sample)


class Failures:
    """Lets a test go on after a sample fails, and fails it at the end with a line for each."""

    def __init__(self, name):
        self._name, self._lines = name, []

    @contextmanager
    def of(self, sample):
        try:
            yield
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            self._lines.append(f"{self._name}({sample}): {type(error).__name__}: {reason}")

    def report(self):
        if self._lines:
            pytest.fail("\n".join([f"{len(self._lines)} samples failed", *self._lines[:_SHOWN]]), pytrace=False)
