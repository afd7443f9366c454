"""The npy format, against NumPy."""

import io

import numpy as np
import pytest

import tensord as td
from tensord.spec.wire import npy


def joined(body):
    data = b"".join(body.chunks)
    assert len(data) == body.size
    return data


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("x", [np.array(3.5), np.zeros((0, 2), bool), np.arange(6, dtype=">u2").reshape(2, 3).T])
def test_npy_agrees_with_numpy_both_ways(x, version):
    ours = npy.decode(memoryview(saved(x, version)))
    back = np.load(io.BytesIO(joined(npy.encode(ours))))
    assert (ours.dtype.isnative, back.dtype.name, back.shape, back.tolist()) == (
        True,
        x.dtype.name,
        x.shape,
        x.tolist(),
    )


def npy_by_hand(header):
    return memoryview(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + b"\1\0\2\0")


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }  \n",  # Python 2
        "{'descr':'<i2','fortran_order':True,'shape':(1,2,)}",
        '{ "shape" : ( 1 , 2 ),\n\t"fortran_order": False, "descr": "int16" }\r\n',
    ],
)
def test_an_npy_header_from_another_writer_is_read_without_a_warning(header):
    assert npy.decode(npy_by_hand(header)).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("descr", "shape", "error"),
    [
        ("'a4'", "(1,)", td.DTypeError),
        ("'(2)i1,i1'", "(1,)", td.DTypeError),
        ("('<i2', [('a', 'i1'), ('b', 'i1')])", "(2,)", td.MalformedDataError),
        (r"'\d'", "(2,)", td.MalformedDataError),
        ("'<i2'", "(2if 1else 1,)", td.MalformedDataError),
        ("'<i2'", "(2)", td.MalformedDataError),
        ("'<i2'", f"({'9' * 5000},)", td.MalformedDataError),
        ("'<i2'", f"({2**64},)", td.TooLargeError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_odd_npy_header_is_refused_without_a_warning(descr, shape, error, recwarn):
    with pytest.raises(error):
        npy.decode(npy_by_hand(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"))
    assert not recwarn


@pytest.mark.parametrize("x", [np.array([None]), np.array(["a"]), np.zeros(1, "i4,i4"), np.zeros(1, "M8[D]")])
def test_an_npy_file_of_anything_but_numbers_is_refused(x):
    with pytest.raises(td.DTypeError):
        npy.decode(memoryview(saved(x)))
