"""Numbers in a column of text: their notations, and their units."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tests.support.tables import passed_on, read

NOTATIONS = {
    "plain": lambda text: text.replace(",", ""),
    "German": lambda text: text.translate(str.maketrans(",.", ".,")),
    "French": lambda text: text.replace(",", "\N{NARROW NO-BREAK SPACE}").replace(".", ",") + " €",
    "accounting": lambda text: f"(${text[1:]})" if text[0] == "-" else f"${text}",
    "full width": lambda text: "".join(chr(ord(character) + 0xFEE0) for character in text),
    "with a unit": lambda text: f"{text} m²",
}


@given(st.lists(st.none() | st.integers(-(10**12), 10**12), max_size=12), st.sampled_from(list(NOTATIONS)))
def test_each_notation_gives_the_number_that_was_written(cents, notation):
    values = [0.25, *[amount and amount / 100 for amount in cents]]
    cells = ["NA" if value is None else NOTATIONS[notation](f"{value:,.2f}") for value in values]
    assert read("who;x\n" + "".join(f"a;{cell}\n" for cell in cells)).data[:, 0].tolist() == values


def test_a_long_column_is_read_whole():
    values = [(-1) ** n * n * 1001 / 8 for n in range(30_000)]
    text = "who;x\n" + "".join(f"a;{NOTATIONS['German'](f'{value:,}')}\n" for value in values)
    assert read(text).data[:, 0].tolist() == values


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("mass\n5 kg\n12 kg\n", "kg", [5, 12]),
        ("mass\n1,5 kg\nNA\n-2kg\n", "kg", [1.5, None, -2]),
        ("a,5 km/h\nb,6 km/h\n", "km/h", [5, 6]),
        ("Report\n\nwho,t\na,-3.5 °C\nb,20 °C\n", "°C", [-3.5, 20]),
        ('who,cost\na,"USD 1,200.50"\nb,USD 3\n', "USD", [1200.5, 3]),
        ("who;n\na;3 Stk.\n", "Stk.", [3]),
    ],
)
def test_a_unit_that_is_the_same_in_each_cell_is_dropped_with_a_note(text, unit, expected):
    table = read(text)
    assert table.data[:, 0].tolist() == expected
    assert f"column {table.scanned[0]!r} is read as numbers in {unit!r}" in table.notes


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["5 kg", "300 g"], "numbers in different units, such as '5 kg' and '300 g'"),
        (["5 mW", "5 MW"], "numbers in different units"),
        (["5 kg", "6 kg", "7"], "numbers in different units"),
        (["5 Jan", "6 Jan"], "dates"),
        (["9 am", "10 am"], "text"),
        (["4th", "5th"], "text"),
        (["INV 1001", "INV 1002"], "text"),
        (["0012A", "0345A"], "text"),
        (["0012W", "0345W"], "codes with leading zeros"),
    ],
)
def test_other_text_with_digits_is_left_out(cells, reason):
    assert read("x,n\n" + "".join(f"{cell},1\n" for cell in cells)).reasons["x"].startswith(reason)


def test_different_units_are_never_scanned_together():
    with pytest.raises(td.MalformedDataError, match="line 3, column 'x': '300 g' has another unit than '5 kg'"):
        read("x,n\n5 kg,1\n300 g,2\n", ["x"])


def test_an_unscanned_column_of_text_gets_a_type_only_where_that_loses_nothing():
    text = (
        "x;day;zip;big;whole;fraction\n1;01.02.2024;01234;99999999999999999999;1.200;1,5\n2;02.02.2024;98101;1;NA;2\n"
    )
    assert passed_on(read(text, ["x"])).to_pydict() == {
        "day": ["01.02.2024", "02.02.2024"],
        "zip": ["01234", "98101"],
        "big": ["99999999999999999999", "1"],
        "whole": [1200, None],
        "fraction": [1.5, 2],
        "x_cummin": [1, 2],
    }


@pytest.mark.parametrize(
    "unit", [" kg", "kg", " m2", "m3", " m/s", " m/s2", " °C", " V", " A", " kWh", " EUR", " days"]
)
def test_common_units_are_read(unit):
    assert read(f"x\n5{unit}\n21.5{unit}\n").data.tolist() == [[5], [21.5]]


@pytest.mark.parametrize(
    "cells",
    [("7203 JP", "6758 JP"), ("12A", "14A"), ("3b", "4b"), ("1980s", "1990s"), ("1 Main", "2 Main"), ("5 m2", "5 m3")],
)
def test_identifiers_and_mixed_powers_pass_through(cells):
    text = "x,n\n" + "".join(f"{cell},1\n" for cell in cells)
    assert passed_on(read(text)).to_pydict() == {"x": list(cells), "n_cummin": [1, 1]}


def test_a_column_that_names_the_groups_keeps_its_unit():
    table = read("size,n\n5 kg,1\n10 kg,2\n", by=["size"])
    assert (passed_on(table).to_pydict(), table.notes) == ({"size": ["5 kg", "10 kg"], "n_cummin": [1, 2]}, [])
