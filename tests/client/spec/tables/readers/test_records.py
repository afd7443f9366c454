"""JSON Lines."""

import json

import pytest

import tensord as td
from tensord.spec import wire
from tests.support.tables import read


def load(text, **options):
    return read(text, format=wire.JSON_LINES, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('\ufeff{"a": 1, "b": 2}\r\n\r\n{"b": 4, "a": 3}', [[1, 2], [3, 4]]),
        ('{"a": 1.234}\n{"a": 990}\n{"a": "NA"}\n{"a": NaN}\n{"a": "2,5"}\n', [[1.234], [990], [None], [None], [2.5]]),
        ('{"a": 9007199254740993}\n{"b": 1, "a": null}\n', [[2**53 + 1, None], [None, 1]]),
        ('{"a": 1, "tags": ["x"], "ok": true, "\\ud800": "\\udc00"}\n', [[1]]),
    ],
)
def test_records_are_read_by_their_fields(text, expected):
    assert load(text).data.tolist() == expected


def test_a_field_may_first_appear_far_into_a_file():
    lines = [json.dumps({"a": n, "padding": "x" * 1000}) for n in range(1100)] + ['{"a": 1100, "b": 5}']
    assert load("\n".join(lines)).data.tolist() == [[n, None] for n in range(1100)] + [[1100, 5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n\n{"a": \n', "line 3 must be one JSON object: not valid JSON"),
        ('{"a": 1}, {"a": 2}\n', "line 1 must be one JSON object"),
        ("[1, 2]\n", r"line 1 must be one JSON object: it is \[1, 2\]"),
        ('{"a": 1}, {"a": 2}\n{"a": 3\n"b": 4}\n', "line 1 must be one JSON object"),
        ('{"a": [{}\n{}]}\n{"a": 1}, 0, {"a": 2}\n', "line 1 must be one JSON object"),
        ('{"a": 1}\n\n{"a": "x"}\n', "line 3, column 'a': 'x' is not a number"),
        ('{"a": 1e999}\n', "does not fit float64"),
        ("".join(f'{{"k{n}": 1}}\n' for n in range(200)), "few fields in common"),
        ('{"a": 1}'.encode("utf-16"), "--encoding"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_error_names_the_line_and_the_cause(text, message):
    with pytest.raises(td.MalformedDataError, match=message):
        load(text)
