"""npy, against `numpy.load` and a round trip.

An input that starts with a brace is a header, a line break and the data, so that a mutation keeps the length right.
"""

import io
import re
import warnings

import numpy as np

from tensord.spec import dtypes
from tensord.spec.wire import npy


def _saved(array, version=(1, 0)):
    np.lib.format.write_array(file := io.BytesIO(), array, version, allow_pickle=False)
    return file.getvalue()


_ARRAYS = [np.ones((2, 1), dtype) for dtype in ("?", "i1", ">u2", "<f2", ">f4", "<i8", ">c16")]
_ARRAYS += [np.arange(6, dtype="u1").reshape(2, 3).T, np.ones(()), np.ones((0, 3))]
SEEDS = [_saved(_ARRAYS[1], (major, 0)) for major in (1, 2, 3)]
SEEDS += [re.sub(b" +\n", b"\n", _saved(array)[10:], count=1) for array in _ARRAYS]
_VALUES = [
    "'O'",
    "'<U1'",
    "'V0'",
    "'M8[s]'",
    "'a1'",
    "'T'",
    "'g'",
    "'bfloat16'",
    "'int'",
    "'i1,i1'",
    "'(2,)i1'",
    "'2i1'",
]
_VALUES += ["[('a','i1')]", "('i1',(2,))", "('<i2',[('a','i1'),('b','i1')])", "('i1',())", "'\\d'", "b'i1'", "{}", "()"]
_VALUES += ["True", "False", "None", "0", "1", "2", "-1", "2L", "1.0", "1if", "72057594037927937", "1," * 64, "0x10"]
WORDS = [*_VALUES, "\x93NUMPY", "'descr'", "'shape'", "'fortran_order'", "((((", "))))", "----", "#", "\\", "'''"]


def mutate(data, chance):
    """Replace one value in the header."""
    if spans := [found.span() for found in re.finditer(rb"'[^']*'|\w+|\([^()]*\)", data.partition(b"\n")[0])]:
        begin, end = chance.choice(spans)
        return data[:begin] + chance.choice(_VALUES).encode() + data[end:]
    return None


def framed(data):
    return b"\x93NUMPY\1\0" + (data.find(b"\n") + 1).to_bytes(2, "little") + data if data.startswith(b"{") else data


def check(data):
    body = framed(data)
    # A warning inside the decoder must not pass for a refusal: in the service it is no error, and reaches the log.
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            array = npy.decode(memoryview(body))
        finally:
            assert not caught, caught[0]
    with warnings.catch_warnings(action="ignore"):
        theirs = np.load(io.BytesIO(body), allow_pickle=False)
    assert array.dtype in dtypes.NAMES
    assert array.dtype.names is None
    assert (array.shape, array.dtype) == (theirs.shape, theirs.dtype.newbyteorder("="))
    expected = theirs.view(np.uint8) != 0 if array.dtype == dtypes.bool_ else theirs.astype(array.dtype)
    assert array.tobytes() == expected.tobytes()
    if array.dtype != dtypes.bfloat16:
        again = np.load(io.BytesIO(b"".join(npy.encode(array).chunks)), allow_pickle=False)
        assert (again.shape, again.dtype, again.tobytes()) == (array.shape, array.dtype, array.tobytes())
