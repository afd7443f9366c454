"""Tables with missing values, as spreadsheets, R, pandas and databases write them."""

import numpy as np
import pandas as pd
import pytest

import tensord as td
from tests.support.tables import read, written

MARKS = ["", "NA", "N/A", "n/a", "#N/A", "#NV", "#NULL!", "<NA>", "null", "NULL", "None", "\\N", ".", "..", ":", "-"]
_ = None


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("day,a,b\n2024-01-01,@,2\n2024-01-02,3,@\n2024-01-03,@,@\n", "int64", [[_, 2], [3, _], [_, _]]),
        ("a;b\n@;1.000\n1,5;@\n", "float64", [[_, 1000], [1.5, _]]),
        ("a\tb\n@\t$2\n9007199254740993\t@\n", "int64", [[_, 2], [2**53 + 1, _]]),
        ("@,2\n3,4\n@,5\n", "int64", [[_, 2], [3, 4], [_, 5]]),
        ("2024-01-01,@,@\n2024-01-02,3,4\n", "int64", [[_, _], [3, 4]]),
        ("a,b\n@,@\n1,2\n@,@\n3,4\n", "int64", [[_, _], [1, 2], [_, _], [3, 4]]),
        ("t\n@\n1,5\n@\n@\n@\n2,5\n3,5\n", "float64", [[_], [1.5], [_], [_], [_], [2.5], [3.5]]),
        ("a,b\n" + "@,1\n" * 300 + "2,1\n", "int64", [[_, 1]] * 300 + [[2, 1]]),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_mark_is_a_missing_value_and_its_column_keeps_its_kind(mark, text, dtype, expected):
    data = read(text.replace("@", mark)).data
    assert (data.dtype, data.tolist()) == (dtype, expected)


@pytest.mark.parametrize("na_rep", ["", "NA"])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("sep", [",", ";", "\t"])
def test_what_pandas_writes_comes_back(na_rep, index, width, sep):
    rng = np.random.default_rng(0)
    x = np.ma.array(rng.integers(-9, 9, (60, width)), mask=rng.random((60, width)) < 0.7)
    x[-1] = 1
    frame = pd.DataFrame(x, columns=[*"abc"][:width]).astype("Int64")
    assert read(frame.to_csv(na_rep=na_rep, index=index, sep=sep)).data.tolist() == x.tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t\n1\n\n\n2\n3\n\n\n", [[1], [_], [_], [2], [3]]),
        ("\n\n1\n\n2\n3\n", [[1], [_], [2], [3]]),
        ("t\r\r\n1\r\r\nNA\r\r\n2\r\r\n", [[1], [_], [2]]),
        ("a,b\n1,2\n\n3,4\n,\n", [[1, 2], [3, 4]]),
        ("who,a\nx,1\n,\ny,2\n", [[1], [2]]),
        ("who,a\r\r\nx,1\r\r\ny,2\r\r\nz,\r\r\nw,3\r\r\n", [[1], [2], [_], [3]]),
        ("who,a,b\nx,,\ny,1,2\n", [[_, _], [1, 2]]),
        ("who,a\n\nx,NA\ny,2\n", [[_], [2]]),
        ("order,n\n#1001,3\n#1002,\n#1003,1\n", [[3], [_], [1]]),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", [[1, 2, 3], [4, 5, _], [6, 7, 8]]),
        ("NA,NA\n1,2\n", [[_, _], [1, 2]]),
        ("#N/A\n1\n2\n", [[_], [1], [2]]),
        ("NA,5\n2024-01-02,3\n2024-01-03,4\n", [[5], [3], [4]]),
        ("NA,EU\n1,2\n", [[1, 2]]),
        (",0\n2024-01-02,3\n", [[3]]),
        ("a b\n1 2\nNA NA\n", [[1, 2], [_, _]]),
        ("a\tb\n1\t5\t6\n2\t7\t\n3\t8\t9\n", [[5, 6], [7, _], [8, 9]]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_where_a_missing_value_could_be_taken_for_layout(text, expected):
    assert read(text).data.tolist() == expected


def test_between_spaces_an_empty_cell_has_no_place():
    with pytest.raises(td.MalformedDataError, match="line 3, column 'c': an empty cell could belong to any column"):
        read("a b c\n1 2 3\n4   6\n7 8 9\n", delimiter=" ")


def test_nan_is_missing_and_a_table_without_missing_numbers_is_plain():
    assert read("a\nNaN\nNA\n1\n").data.mask.tolist() == [[True], [True], [False]]
    assert type(read("who,a\nNA,inf\n,1\n").data) is np.ndarray


def test_missing_values_do_not_change_what_a_column_is_and_text_stays_as_written():
    text = "date,zip,country,none,mass,n\n20240101,02134,NA,NA,3 kg,1\nNA,,ZA,,,2\n20240103,98101,-,null,NA,3\n"
    table = read(text)
    reasons = [reason.split(",")[0] for reason in table.reasons.values()]
    assert reasons == ["dates", "codes with leading zeros", "text", "empty"]
    assert table.data.tolist() == [[3, 1], [_, 2], [_, 3]]
    assert list(table.other_columns["country"]) == ["NA", "ZA", "-"]
    assert read(text, ["none", "n"]).data.tolist() == [[_, 1], [_, 2], [_, 3]]


@pytest.mark.parametrize("dates", [["2024-01-03", "", "2024-01-01", "NaT"], ["20240103", "NA", "20240101", "NULL"]])
def test_rows_without_a_date_are_scanned_and_the_others_show_the_order(dates):
    table = read("date,a\n" + "".join(f"{date},1\n" for date in dates))
    assert (table.date, len(table.data)) == ("date", 4)
    assert table.notes == ["2 rows have no date, the first on line 3; they are scanned like the others"]
    assert "newest first" in table.report("cummin", {})["warnings"][0]


def test_a_note_counts_the_missing_values_and_names_their_marks_however_many_notes_there_are():
    notes = read("a,b\n" + "1,2\n# a comment\n" * 12 + "3,-\n,4\n").notes
    assert notes[-1] == "read 2 of 28 cells as missing (empty, '-'), the first on line 26, column 'b'"
    assert "line 3 has 2 of 3 cells" in read("a,b,c\n1,2,3\n4,5\n6,7,8\n").notes[0]


def test_a_missing_value_is_written_as_an_empty_cell_that_keeps_its_row():
    table = read("a\n1\nNA\n2\n")
    assert written(table, {"out": table.data}) == [["a_cummin"], ["1"], [""], ["2"]]


def test_one_missing_cell_is_noted_in_the_singular():
    assert read("a\n1\nNA\n").notes == ["read 1 of 2 cells as missing ('NA'), on line 3, column 'a'"]
