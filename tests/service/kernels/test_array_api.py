"""What the kernels against the Array API compute by themselves, on plug-in devices, against NumPy and Python."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tensord.spec.ops import OPS
from tests.service.autograd.harness import on
from tests.support.devices import PLUG_INS, on_devices


def some_key(rng, shape):
    key, dim = [], 0
    while dim < len(shape) and rng.random() < 0.85:
        size, kind = shape[dim], rng.choice(["slice", "slice", "integer", "array", "mask", "none", "truth", "..."])
        if kind == "slice":
            ends = [None if rng.random() < 0.5 else int(rng.integers(-6, 7)) for _ in range(2)]
            key.append(slice(*ends, int(rng.choice([1, 1, -1, 2, -2, 3, 2**62]))))
        elif kind in ("integer", "array"):
            at = rng.integers(-size, size + (not size or rng.random() < 0.1), [(), (2,), (3, 1), (0,)][rng.integers(4)])
            key.append(np.asarray(at) if kind == "array" else int(rng.integers(-size, max(size, 1))))
        elif kind == "mask":
            key.append(rng.random(shape[dim : dim + rng.integers(1, 3)]) < 0.4)
            dim += key[-1].ndim - 1
        elif kind == "..." and not any(entry is ... for entry in key):
            key.append(...)
            dim += int(rng.integers(2)) - 1
        else:
            key.append(np.array(rng.random() < 0.7) if kind == "truth" else None)
            dim -= 1
        dim += 1
    return tuple(key)


@pytest.mark.sampled(torch=0)
@on_devices(*PLUG_INS)
def test_any_key_reads_and_writes_as_on_the_cpu(device):
    @given(st.integers(0, 2**32))
    def agrees(seed):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([0, 1, 2, 3, 3, 4, 5], rng.integers(5)).tolist())
        x, key = np.arange(math.prod(shape)).reshape(shape), some_key(rng, shape)
        found = []
        for where in (device, "cpu"):
            with on(where) as upload:
                device_key = tuple(upload(entry) if isinstance(entry, np.ndarray) else entry for entry in key)
                try:
                    read = OPS["getitem"].function(upload(x), device_key).numpy()
                    value = -1 - np.arange(read.size).reshape(read.shape)
                    found.append((read, OPS["setitem"].function(upload(x), device_key, upload(value)).numpy()))
                except td.OutOfRangeError:
                    found.append(None)
        assert (found[0] is None) == (found[1] is None), key
        if found[0]:
            np.testing.assert_array_equal(found[0][0], x[key], strict=True)
            x[key] = value
            np.testing.assert_array_equal(found[0][1], x, strict=True)

    agrees()


@on_devices(*PLUG_INS)
def test_an_upper_factor_comes_from_the_lower_triangle(device):
    with on(device) as upload:
        found = td.linalg.cholesky(upload([[2, 100], [1j, 3]]), upper=True).numpy()
    np.testing.assert_allclose(found.conj().T @ found, [[2, -1j], [1j, 3]], rtol=1e-14)


@on_devices("strict")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_within_a_few_units_of_the_last_place(device, dtype):
    x = np.concatenate([np.linspace(-7, 7, 20_001), np.geomspace(1e-30, 1, 500)]).astype(dtype)
    with on(device) as upload:
        found = td.erf(upload(x)).numpy()
    np.testing.assert_allclose(found, [math.erf(value) for value in x.tolist()], rtol=3 * np.finfo(dtype).eps)


@on_devices(*PLUG_INS)
def test_scatter_add_sums_long_runs_of_one_position(device):
    rng = np.random.default_rng(0)
    index, src, expected = rng.integers(-3, 3, 5000), rng.integers(-9, 9, 5000), np.arange(7)
    with on(device) as upload:
        found = td.scatter_add(upload(expected), 0, upload(index), upload(src)).numpy()
    np.add.at(expected, index, src)
    assert found.tolist() == expected.tolist()


@on_devices("cpu", "xla", *PLUG_INS)
def test_the_kernels_that_backends_share_agree_with_numpy(device):
    matrix, counts = np.array([[2.0, 1.0], [1.0, 3.0]]), np.array([2, 0], np.int8)
    with on(device) as upload:
        x, parts = upload(matrix), [matrix.T, np.zeros((0, 3)), np.array(7.0)]
        for found, expected in [
            (td.concat(tuple(map(upload, parts)), axis=None), np.concatenate(parts, axis=None)),
            (td.concat((x[:, :0], x), axis=-1), matrix),
            (td.repeat(x, upload(counts), axis=1), np.repeat(matrix, counts, axis=1)),
            (td.repeat(x[:0], upload(counts[:1]), axis=0), matrix[:0]),
            (td.arange(0.5, 2, 0.25, device=x.device), np.arange(0.5, 2, 0.25)),
            (td.arange(5, -5, -3, device=x.device), np.arange(5, -5, -3)),
            (td.prod(x, axis=0), matrix.prod(0)),
            (td.linalg.solve(x, x[0]), np.linalg.solve(matrix, matrix[0])),
            (td.fft.rfft(x), np.fft.rfft(matrix)),
            (td.fft.irfft(x, n=3), np.fft.irfft(matrix, n=3)),
            (td.fft.fft(upload(counts)), np.fft.fft(counts)),
            (td.fft.ifft(x[:, :0], n=2), np.zeros((2, 2), complex)),
            (td.imag(x * 1j) + td.real(x * 1j) + td.imag(x), matrix),
            (td.where(upload(counts), x, 0.5), np.where(counts, matrix, 0.5)),
            (td.permute_dims(td.broadcast_to(x, (3, 2, 2)), (-1, 0, 1)), np.stack([matrix] * 3).transpose(2, 0, 1)),
        ]:
            np.testing.assert_allclose(found.numpy(), expected, atol=1e-15, strict=True)
        with pytest.raises(td.LinAlgError, match="singular"):
            td.linalg.inv(x * 0).numpy()
        with pytest.raises(td.InvalidArgumentError, match="repeats holds -2"):
            td.repeat(x, upload(-counts), axis=1).numpy()
