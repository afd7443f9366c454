"""CSV: encodings, and rows beyond the first ones, from which the header is found."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tests.support.tables import read

TEXT = "Größe;Preis\r\nklein;1,5 €\r\ngroß;2 €\r\n"


@pytest.mark.parametrize("encoding", ["windows-1252", "UTF-16", "utf-16-le", "utf-16-be", "utf-32", "utf-8-sig"])
def test_a_file_is_read_in_the_encoding_that_is_named(encoding):
    table = read(TEXT.encode(encoding), encoding=encoding)
    assert (table.data.tolist(), list(table.other_columns["Größe"])) == ([[1.5], [2]], ["klein", "groß"])


@pytest.mark.parametrize("data", [TEXT.encode("cp1252"), TEXT.encode("utf-16"), "a\n1\n".encode("utf-16-le")])
def test_the_error_for_another_encoding_names_the_option(data):
    with pytest.raises(td.MalformedDataError, match="with --encoding, or the charset"):
        read(data)


@pytest.mark.parametrize("encoding", ["klingon", "zlib", "punycode", "unicode_escape", "", "a\0"])
def test_only_a_character_set_is_an_encoding(encoding):
    with pytest.raises(td.InvalidArgumentError, match="there is no encoding"):
        read(TEXT, encoding=encoding)


@given(
    st.lists(
        st.tuples(st.text('ab,;§" \n', max_size=6), st.integers(0, 2), st.integers(-9, 9)), min_size=1, max_size=8
    ),
    st.sampled_from(",;§"),
)
def test_quoted_and_ragged_rows_are_read_as_the_csv_module_wrote_them(rows, delimiter):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerows([["text", "a", "b"], ["x", 0, 0]])
    writer.writerows([f"x{text}x", number, *[number, ""][:extra]] for text, extra, number in rows)

    table = read(file.getvalue(), delimiter=delimiter, skip=0, header=True)
    assert list(table.other_columns["text"])[1:] == [f"x{text}x" for text, _, _ in rows]
    assert table.data[1:].tolist() == [[number, number if extra else None] for _, extra, number in rows]


def test_lines_are_counted_past_blank_lines_comments_and_quoted_line_breaks():
    text = "who,n\n" + "a,1\n" * 300 + '\n# checked\n"b\n\nc",2\n,\nd,3,\ne,oops\n'
    with pytest.raises(td.MalformedDataError, match="line 309, column 'n': 'oops'"):
        read(text)
    with pytest.raises(td.MalformedDataError, match="line 309: a quote is opened and never closed"):
        read(text.replace("e,oops", '"e,4\nf,5'))


@pytest.mark.parametrize("delimiter", [", ", "   "])
def test_spaces_before_a_quote_do_not_undo_it(delimiter):
    rows = [["n", "who"], *[["1", '"Doe, ""J"",  Jr"']] * 250]
    table = read("".join(f" {delimiter.join(row)}\n" for row in rows), delimiter=delimiter[0])
    assert list(table.other_columns["who"]) == ['Doe, "J",  Jr'] * 250


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("last", ['3,"4\n', '3,"4', '"3","4\n\n', '3, "', '"3,4', '3,"4""'])
def test_a_file_that_is_cut_off_inside_a_quote_is_refused(rows, last):
    with pytest.raises(td.MalformedDataError, match=f"line {rows + 2}: a quote is opened and never closed"):
        read("a,b\n" + "1,2\n" * rows + last)


@pytest.mark.parametrize("last", ['5" nail', '"x" ', '"x,""y"', '""'])
def test_other_quotes_may_end_a_file(last):
    assert read(f"a,b\n1,x\n2,{last}").data.tolist() == [[1], [2]]
