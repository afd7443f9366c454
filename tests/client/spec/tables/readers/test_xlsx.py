"""Workbooks: their sheets, the types of their cells, and the limit on what they expand to."""

from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

import tensord as td
from tensord.spec import wire
from tests.support.tables import as_xlsx, read, saved


def load(data, *columns, **options):
    return read(data, *columns, format=wire.XLSX, **options)


BOOK = as_xlsx(Empty=[], Prices=[["a"], [1]], Notes=[["words"], ["more"]], Volumes=[["b"], [2]])


def test_the_first_sheet_with_cells_is_read_unless_another_is_named():
    report = load(BOOK).report(None, {})
    assert (report["columns"], report["sheet"], len(report["sheets"])) == (["a"], "Prices", 4)
    assert report["notes"] == ["read the sheet 'Prices'; --sheet chooses another: 'Empty', 'Notes', 'Volumes'"]
    assert load(BOOK, sheet="volumes").data.tolist() == [[2]]


def test_an_error_names_the_sheets():
    with pytest.raises(td.InvalidArgumentError, match="no sheet 'x'; it has 'Empty', 'Prices', 'Notes', 'Volumes'"):
        load(BOOK, sheet="x")
    with pytest.raises(td.MalformedDataError, match=r"sheet 'Notes' \(--sheet .*no numeric column") as caught:
        load(BOOK, sheet="Notes")
    assert (caught.value.sheet, caught.value.sheets) == ("Notes", ["Empty", "Prices", "Notes", "Volumes"])


def test_a_hidden_sheet_is_read_only_by_name():
    workbook = openpyxl.Workbook()
    workbook.active.append([1])
    workbook.active.sheet_state = "hidden"
    workbook.create_sheet("Shown").append([2])
    data = saved(workbook.save)
    assert [load(data, sheet=name).data.tolist() for name in (None, "Sheet")] == [[[2]], [[1]]]


def test_titles_empty_rows_and_footers_are_skipped_as_in_csv():
    rows = [
        ["Sales"],
        [],
        ["day", "n"],
        [date(2024, 1, 2), 1],
        [datetime(2024, 1, 3, 9, 30), 2],
        [],
        ["Source: us"],
    ]
    table = load(as_xlsx(A=rows))
    assert (table.data.tolist(), list(table.other_columns["day"])) == (
        [[1], [2]],
        ["2024-01-02", "2024-01-03 09:30:00"],
    )
    assert table.notes == [
        "skipped what is above row 3, from 'Sales' on",
        "skipped the text from row 7 on, 'Source: us'",
    ]
    assert load(as_xlsx(A=rows[:5]), skip=3, header=False).data.tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ([1.234, 990], {}, [1.234, 990]),
        ([1.234, "2,5", "#N/A", "-"], {}, [1.234, 2.5, None, None]),
        ([1.234, "1.234"], {"decimal": ","}, [1.234, 1234]),
        ([1e20, 0.1 + 0.2], {}, [1e20, 0.3]),
        (["5 kg", "7 kg"], {}, [5, 7]),
    ],
)
def test_a_stored_number_has_no_decimal_mark_to_misread_and_text_is_read_as_in_csv(cells, options, expected):
    assert load(as_xlsx(A=[["x"], *zip(cells)]), **options).data[:, 0].tolist() == expected


def test_a_formulas_error_is_not_taken_for_a_missing_value():
    with pytest.raises(td.MalformedDataError, match="row 3, column 'x': '#DIV/0!' is not a number"):
        load(as_xlsx(A=[["x"], [1], ["#DIV/0!"], [2]]))


def test_a_label_that_pandas_merges_down_its_rows_names_the_group_of_each():
    frame = pd.DataFrame({"who": [*"aabbb"], "what": [*"xyxyz"], "n": range(5)}).set_index(["who", "what"])
    assert load(saved(frame.to_excel), by=["who"]).groups.keys().tolist() == [0, 0, 1, 1, 1]


def workbook_with(fill):
    def write(file):
        with xlsxwriter.Workbook(file) as workbook:
            workbook.add_worksheet().write_column(0, 0, ["x", 1])
            fill(workbook, workbook.add_worksheet("Other"))

    return saved(write)


def test_a_sheet_that_expands_past_the_limit_is_refused_and_does_not_hinder_another():
    corners = workbook_with(lambda _, sheet: [sheet.write(cell, 1) for cell in ("A1", "XFD1048576")])
    with pytest.raises(td.TooLargeError, match="spans 1,048,576 rows and 16,384 columns, and the table inflates"):
        load(corners, sheet="Other")
    assert load(corners).data.tolist() == [[1]]

    one_string = workbook_with(lambda _, sheet: sheet.write_column(0, 0, ["x" * 32000] * 1100))
    with pytest.raises(td.TooLargeError, match="inflates"):
        load(one_string, sheet="Other")


def test_a_formatted_cell_without_a_value_does_not_widen_the_table():
    def fill(workbook, sheet):
        sheet.write_column(0, 0, ["y", 2])
        sheet.write_blank("XFD1048576", None, workbook.add_format({"bold": True}))

    assert load(workbook_with(fill), sheet="Other").data.tolist() == [[2]]
