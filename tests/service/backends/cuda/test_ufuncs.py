"""The replacements for CuPy's ufuncs. Their source runs on the CPU, and is compared with NumPy and PyTorch."""

import ctypes
import subprocess

import ml_dtypes
import numpy as np
import pytest

from tensord.spec import dtypes
from tensord_service.backends.cuda import ufuncs
from tests.ops.record import CLOSE, EXACT
from tests.ops.samples import Draw, edges, extremes
from tests.support.arrays import from_torch, to_torch

_HEADER = """
#include <complex>
#include <cstdint>
#include <cstring>
#define __device__
using namespace std;
typedef float float32_t; typedef double float64_t; typedef uint16_t float16_t, bfloat16_t;
typedef complex<float> complex64_t; typedef complex<double> complex128_t;
"""
_LOOP = """
extern "C" void {name}_{dtype}({dtype}_t* a, {dtype}_t* b, {dtype}_t* out, int count) {{
  typedef {dtype}_t in0_type;
  for (int i = 0; i < count; i++) {{ in0_type in0 = a[i], in1 = b[i], &out0 = out[i]; {code}; }}
}}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    loops = [_LOOP.format(name=name, dtype=dtype, code=code) for (name, dtype), (_, code) in ufuncs.ROUTINES.items()]
    path = tmp_path_factory.mktemp("ufuncs") / "ufuncs.so"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=_HEADER + ufuncs.SOURCE + "".join(loops), text=True, check=True)
    return ctypes.CDLL(str(path))


def _values(dtype):
    draw = Draw(0)
    if dtype in dtypes.INTEGERS:
        return np.concatenate([edges(dtype), np.arange(66, dtype=dtype), np.array([2**32 + 1]).astype(dtype)])
    if dtype in dtypes.COMPLEXES:
        return draw.dense((200,), dtype)
    spread = (draw.rng.normal(size=100) * 10 ** draw.rng.uniform(-4, 4, 100)).astype(dtype)
    limits = ml_dtypes.finfo(dtype)
    ends = np.array([0.1, limits.max, limits.smallest_subnormal, -limits.smallest_subnormal], dtype)
    return np.concatenate([edges(dtype), extremes(dtype), spread, ends])


@pytest.mark.parametrize(("name", "dtype"), ufuncs.ROUTINES, ids=str)
def test_a_routine_gives_what_the_reference_gives(library, name, dtype):
    values, (count, _) = _values(dtype), ufuncs.ROUTINES[name, dtype]
    operands = [x.flatten() for x in np.meshgrid(*[values] * count)]
    result = np.empty_like(operands[0])
    addresses = [ctypes.c_void_p(x.ctypes.data) for x in (operands[0], operands[-1], result)]
    getattr(library, f"{name}_{dtype}")(*addresses, result.size)
    with np.errstate(all="ignore"):
        if name == "nextafter":
            expected = from_torch(to_torch(operands[0]).nextafter(to_torch(operands[1])))
        else:
            expected = getattr(np, name)(*operands)
        (CLOSE if dtype in dtypes.COMPLEXES else EXACT)([result], [expected])
