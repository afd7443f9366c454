"""Reading and writing CSV tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tests.support.tables import read, written

CLEAN = "day,price,units\n2024-01-01,1234.5,1200\n2024-01-02,-0.25,7\n2024-01-03,9.125,24000\n"
GERMAN = "day;price;units\n2024-01-01;1.234,5;1.200\n2024-01-02;-0,25;7\n2024-01-03;9,125;24.000\n"
SAME_AS_CLEAN = {
    "clean": CLEAN,
    "BOM and CRLF": "\N{BYTE ORDER MARK}" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.strip(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas and thousands": GERMAN,
    "thousands in spaces": GERMAN.replace(".", "\N{NARROW NO-BREAK SPACE}"),
    "thousands in quotes": CLEAN.replace("1234.5", '"1,234.5"').replace("24000", '"24,000"'),
    "Swiss thousands": CLEAN.replace("1234.5", "1'234.5"),
    "quoted decimal commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "signs": CLEAN.replace("-0.25", "\N{MINUS SIGN}0.25").replace(",7", ",+7"),
    "accounting": CLEAN.replace("-0.25", "($0.25)").replace("1234.5", "$1234.5").replace("9.125", "$9.125"),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Prices, in euros\n" + GERMAN,
    "title with a comma": "Prices, in dollars\n" + CLEAN,
    "padded title": "Prices 2024,,\n,,\n" + CLEAN,
    "facts above": "Station:,Seattle\nExported:,2024-02-01\n\n" + CLEAN,
    "facts of another width": "latitude,longitude,elevation,zone\n52.5,13.4,38,GMT\n\n" + CLEAN,
    "a bank's facts": "Konto;DE12\n\nVon;01.01.2024\nStand;1.234,50 EUR\n\nSortierung;Datum\n\n" + GERMAN,
    "header as a comment": "# " + CLEAN,
    "doubled line breaks": CLEAN.replace("\n", "\r\r\n"),
    "blanks between cells": CLEAN.replace(",", "  "),
    "brackets inside the currency": CLEAN.replace("-0.25", "$ (0.25)"),
    "comments": "# made by hand\n" + CLEAN + "# the end\n",
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "footer": CLEAN + "\nSource: the shop,,\n",
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_a_file_as_people_save_it_reads_as_the_clean_one(name):
    table = read(SAME_AS_CLEAN[name])
    assert table.data.tolist() == [[1234.5, 1200], [-0.25, 7], [9.125, 24000]]
    assert (table.scanned, {name: list(cells) for name, cells in table.other_columns.items()}) == (
        ["price", "units"],
        {"day": ["2024-01-01", "2024-01-02", "2024-01-03"]},
    )
    assert table.date == "day"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("t\n1,5\n2\n-3,25\n", {}, [[1.5], [2], [-3.25]]),
        ("t\n1,5\n2,5\n", {}, [[1.5], [2.5]]),
        ("Title\n\nt\n1\n2\n", {}, [[1], [2]]),
        ("5\n3\n4\n", {}, [[5], [3], [4]]),
        ("1,5\n2,6\n", {}, [[1, 5], [2, 6]]),
        ("a,b\n1.234,2\n", {}, [[1.234, 2]]),
        ("a;b\n1.234;2\n", {"decimal": ","}, [[1234, 2]]),
        ("a;b\n1.234;2\n", {"decimal": "."}, [[1.234, 2]]),
        ('a\n"1,23,456.5"\n', {}, [[123456.5]]),
        ("a b\n1 2\n", {"delimiter": " "}, [[1, 2]]),
        ("who,2019,2020\nUS,1,2\n", {"header": True}, [[1, 2]]),
        ("who,2019,2020\nUS,1,2\n", {"header": False}, [[2019, 2020], [1, 2]]),
        ("id\n9007199254740993\n-9223372036854775808\n", {}, [[9007199254740993], [-(2**63)]]),
        (",a\n0,5\n1,6\n", {}, [[5], [6]]),
        ("zip,a\n02134,5\n98101,6\n", {}, [[5], [6]]),
        ("date,a\n20240101,5\n20240102,6\n", {}, [[5], [6]]),
        ("a,a\n1,2\n", {}, [[1, 2]]),
        ("a,B c,d\n1,2,NA\n3,4,5\n", {"columns": ["b C", "a"]}, [[2, 1], [4, 3]]),
        ("# step loss\n1,5\n2,30\n", {}, [[1, 5], [2, 30]]),
        ("1.0e+00 2.5e+00\n3.0e+00 4.0e+00\n", {}, [[1, 2.5], [3, 4]]),
        ("total\n100 200\n300 400\n", {}, [[100200], [300400]]),
        ("a\tb\n1\t5\t6\n2\t7\t8\n", {}, [[5, 6], [7, 8]]),
        (",0\n0,1.5\n1,2.5\n", {}, [[1.5], [2.5]]),
        (",0\na,1.5\nb,2.5\n", {}, [[1.5], [2.5]]),
        ("Station,Seattle\nElevation,56\n\ndate,temp\n2024-01-01,3\n2024-01-02,4\n", {}, [[3], [4]]),
        (
            '"Source","WDI",\n\n"Name","Code","1960","1961",\n"A","B","1","2",\n"C","D","3","4",\n',
            {"header": True},
            [[1, 2], [3, 4]],
        ),
        ("x,1\ny,2\nwho,n\nz,3\n", {"skip": 2}, [[3]]),
        ("# of units,price\n1,2\n", {"columns": ["# of units"]}, [[1]]),
        ("order,n\n#1001,3\n# 1002,4\n", {}, [[3], [4]]),
        ("Month,Sales to date\nJan,1000.5\nFeb,2000\n", {}, [[1000.5], [2000]]),
        ("Year,n\n2020,5\n2021,6\n", {}, [[5], [6]]),
        ('note,n\n"two\nlines, here",1\nb,2\n', {}, [[1], [2]]),
        ("a\n-inf\n1\n", {}, [[-np.inf], [1]]),
    ],
)
def test_other_tables(text, options, expected):
    assert read(text, **options).data.tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1234.5", "12e"), "line 2, column 'price': '12e' is not a number"),
        (CLEAN.replace("1234.5", "1_0"), "'1_0' is not a number"),
        ("a,b\noops,1\n2,3\n", "line 2, column 'a': 'oops' is not a number"),
        ("a;b\n1.234;2\n", "line 2, column 'a': '1.234' could be 1.234 or 1234; say which with --decimal"),
        ("a;b\n1,234;2\n", "'1,234' could be 1234 or 1.234"),
        ("a;b\n1,5;2\n1.5;2\n", "line 3, column 'a': '1.5' has another decimal mark than '1,5'"),
        ("d\tv\nx\t1.100\ny\t990\n", "'1.100' could be 1.100 or 1100"),
        ("Monat;Umsatz\n01.2024;1.100\n02.2024;990\n", "'1.100' could be"),
        ("Zeit;Umsatz\n8.30;1.100\n9.45;990\n", "'1.100' could be"),
        ("a b\n100 200\n300 400\n", "could be one number or several"),
        ("Country,2023\nFR,1.5\nDE,2.5\n", "could be a header or data"),
        ("Name,1,2,5\nFR,1.5,2.5,3.5\nDE,2.5,1.5,0.5\n", "could be a header or data"),
        ("date,v2024-01-01,12024-01-02,2", "--data-binary"),
        ("region,NA\nb,3\nc,4\n", "line 1, .* could be a header or data"),
        ("Na\n3\n4\n", "line 1, .* could be a header or data"),
        (",5\n2024-01-02,3\n2024-01-03,4\n", "line 1, .* could be a header or data"),
        ("a,b\nNA,1\n,2\noops,3\n4,4\n", "line 4, column 'a': 'oops' is not a number"),
        ("a;b\nNA;1\n1.234;2\n", "line 3, column 'a': '1.234' could be"),
        ("a,b\nNA,NA\n,null\n", "no numeric column; it has 'a' .empty., 'b' .empty."),
        ("name,v\na,1\n\nb,oops\nc,3\n", "line 4, column 'v': 'oops'"),
        ("v,n\n1,1\n#DIV/0!,\n3,2\n", "line 3, column 'v': '#DIV/0!'"),
        ("date,v\n,mm\n2024-01-01,1\n2024-01-02,2\n", "one header row"),
        ("a,\nb,3\nc,4\n", "line 1, .* could be a header or data"),
        ("name,v,w\na,1,2\nb,,\n\nc,x,y\nd,3,4\ne,5,6\n", "line 5, column 'v': 'x' is not a number"),
        ("date,v\n2024-01-01,1\n2024-01-02,2\n,3\n", "line 4, column 'date': .*row of totals"),
        ("Year,v\n2020,1\n2021,2\nTotal,3\n", "row of totals"),
        ('name,v\n"5 pipe,1\nb,2\n"6 pipe,3\nd,4\n', "line 2: a quote is opened"),
        ('name\tv\na\t0\n"\t1\n"\t2\nd\t4\n', "line 3: a quote is opened"),
        ("name,v\na,1\nb,2\nc,3\nd,4\n\nname,v,w\nc,1,2\nd,1,2\n", "another table seems to start on line 7"),
        ("a," * 3000 + "b\n" + "1,2\n" * 3000, "has 2 cells, but the table has 3,001 columns"),
        ("a,b\n$1,2\n€1,2\n", "another unit"),
        ("who,2019,2020\nUS,1,2\n", "line 1, .* could be a header or data"),
        (CLEAN.replace("-0.25", "-0,25"), "line 3 has 4 cells, but the table has 3 columns"),
        (CLEAN + "Total,1243.375,25207\n", "line 5, column 'day': 'Total' looks like a row of totals"),
        ('a,b\n1,"x\n2,y\n', "line 2: a quote is opened and never closed"),
        ("a,b\n1,2\n\nPart two\n3,4\n", "line 4, 'Part two', interrupts the table"),
        ("a\n9223372036854775808\n", "does not fit int64"),
        ("a\n1e999\n", "does not fit float64"),
        ("a,b\n9007199254740993,0.5\n", "would be rounded"),
        ("a,b\nx,y\n", "no numeric column; it has 'a' .text., 'b' .text."),
        ("a,b\n", "no rows"),
        ("\n \n", "empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("x\n12\n34".encode("utf-16-le"), "looks like UTF-16"),
        ("x\n12\n34".encode("utf-16-be"), "looks like UTF-16"),
    ],
    ids=lambda text: repr(text)[-30:],
)
def test_what_is_unclear_gets_a_message_that_names_the_cause(text, message):
    with pytest.raises(td.MalformedDataError, match=message):
        read(text)


def test_an_unknown_column_and_too_many_columns_are_refused():
    with pytest.raises(td.InvalidArgumentError, match="no column 'prise'; did you mean 'price'"):
        read(CLEAN, ["prise"])
    with pytest.raises(td.TooLargeError, match="65537 cells, and a table has at most 65536 columns"):
        read(CLEAN + "1,2,3\n" * 300 + "," * 65536)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Sales\n1,5\n2,30\n", "read '1,5' as one cell"),
        ('a,b\n"1,234",2\n', "read '1,234' as 1234; if it is 1.234"),
        ("a\tb\n1.234\t2\n", "read '1.234' as 1.234; if it is 1234"),
        ("Prices\n\n" + CLEAN, "skipped what is above line 3, from 'Prices' on"),
        ("1,2\n3,4\n", "line 1 is read as data"),
        ("a\n5%\n", "5% counts as 5"),
        (CLEAN.replace("2024-01-02", "Jan total"), "1 row has no date, on line 3; it is"),
    ],
)
def test_a_guess_is_never_silent(text, note):
    assert [note in found for found in read(text).notes] == [True]


def test_a_full_date_dates_the_rows_before_a_time_of_day_does():
    assert read("time,day,v\n10:00,2024-01-01,1\n").date == "day"


def test_each_column_that_is_left_out_has_its_reason():
    table = read("a,b,c,d,e,f\n1,x,,3 kg,1/2/2024,4\n2,y,,4 g,1/3/2024,5\n3,7,,5 kg,1/4/2024,6\n", ["a"])
    reasons = [reason.split(",")[0] for reason in table.reasons.values()]
    assert reasons == ["text", "empty", "numbers in different units", "dates", "not asked for"]
    assert "1 of 3 cells is a number" in table.reasons["b"]


@pytest.mark.parametrize(
    ("dates", "newest_first"),
    [
        (["2024-03-01", "2024-02-01", "2024-02-01", "2024-01-01"], True),
        (["2024-01-01", "2024-02-01", "2024-03-01"], False),
        (["01.02.2024", "31.01.2024", "30.01.2024"], True),
        (["30/01/2024", "31/01/2024", "01/02/2024"], False),
        (["1/2/2024", "1/1/2024", "12/31/2023"], True),
        (["3 Feb 2024", "28 Jan 2024", "1 Jan 2024"], True),
        (["2024-01-01T10:00Z", "2024-01-01T09:00Z"], True),
        (["Feb-24", "Jan-24", "Dec-23", "Nov-23"], True),
        (["2024Q1", "2023Q4", "2023Q3"], True),
        (["2024年1月5日", "2023年12月30日"], True),
        (["01.2024", "12.2023", "11.2023"], True),
        (["20240103", "20240102"], True),
        (["2024-01-02", "2024-01-01", "2024-01-03", "2024-01-02"], False),
    ],
)
def test_dates_that_run_newest_first_get_a_warning_unless_the_scan_is_reversed(dates, newest_first):
    table = read("date,a\n" + "".join(f"{date},1\n" for date in dates))
    assert ["--reverse" in warning for warning in table.report("cummin", {})["warnings"]] == [True] * newest_first
    assert table.report("cummin", {"reverse": True})["warnings"] == []


@pytest.mark.parametrize("header", [None, True, False])
@pytest.mark.parametrize("text", ['""', '""\n""\n'])
def test_a_table_of_empty_cells_alone_is_empty(text, header):
    with pytest.raises(td.MalformedDataError, match="the table is empty"):
        read(text, header=header)


def test_a_large_integer_is_exact_behind_thousands_of_zeros():
    text = f"a\n-{'0' * 5000}{2**53 + 1}\n"
    assert read(text + "1\n", header=True, skip=0).data.tolist() == [[-(2**53) - 1], [1]]
    with pytest.raises(td.MalformedDataError, match="would be rounded"):
        read(text + "1.5\n", header=True, skip=0)


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers():
    table = read('=name,@a,b\n=1+1,-1,-5\n"+cmd|x",-2,-6\n-x,-3,-7\n"a,""b""",-4,-8\n', ["@a"])
    assert written(table, {"out": table.data}) == [
        ["'=name", "b", "'@a_cummin"],
        ["'=1+1", "-5", "-1"],
        ["'+cmd|x", "-6", "-2"],
        ["'-x", "-7", "-3"],
        ['a,"b"', "-8", "-4"],
    ]


def test_an_index_across_columns_names_its_column():
    table = read("a,b\n1,2\n")
    rows = written(table, {"values": np.array([[1, 1]]), "indices": np.array([[0, 0]])}, dim=1)
    assert dict(zip(*rows, strict=True))["b_column"] == "a"


@given(
    st.lists(st.sampled_from([*',;\t"\n\n\r .-#:%$()e\0²', "1", "234", "a", "NA", "2024-01-02", "sep="]), max_size=30)
)
def test_any_text_gives_a_table_or_a_callers_error(pieces):
    try:
        table = read("".join(pieces))
    except td.TensordError as error:
        status = error.status
    else:
        status = 400
        assert len(written(table, {"out": table.data})) == len(table.data) + 1
        assert table.report("cummin", {})["columns"]
    assert 400 <= status < 500
