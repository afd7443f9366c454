"""Tables over REST: their formats, charsets, groups and limits."""

import gzip
import io

import httpx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tensord.spec import wire
from tests.support.services import running_service
from tests.support.tables import as_arrow, as_parquet, as_xlsx

FRAME = pd.DataFrame({"who": ["é", "b", "é", "b", "é"], "n": [5, 1, 3, 2, 4]})
TABLE, CSV = pa.Table.from_pandas(FRAME), FRAME.to_csv(index=False)
LINES = FRAME.to_json(orient="records", lines=True).encode()
BODIES = {
    'text/csv; Charset="Windows-1252"': CSV.encode("cp1252"),
    "application/gzip;charset=utf-16": gzip.compress(CSV.encode("utf-16")),
    "application/vnd.apache.parquet; charset=binary": as_parquet(TABLE),
    "application/vnd.apache.arrow.file": as_arrow(TABLE),
    "application/vnd.apache.arrow.stream": as_arrow(TABLE, pa.ipc.new_stream),
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": as_xlsx(
        A=[list(FRAME), *FRAME.values.tolist()]
    ),
    "application/jsonl": LINES,
    "application/x-ndjson": LINES,
}
READERS = {
    "text/csv": pd.read_csv,
    "application/vnd.apache.parquet": pd.read_parquet,
    "application/vnd.apache.arrow.file": lambda file: pa.ipc.open_file(file).read_pandas(),
    "application/vnd.apache.arrow.stream": lambda file: pa.ipc.open_stream(file).read_pandas(),
}


def post(http, op, body, content_type=wire.CSV, accept=wire.JSON, **query):
    headers = {"content-type": content_type, "accept": accept}
    return http.post(f"/v1/ops/{op}", params=query, content=body, headers=headers)


@pytest.mark.parametrize(("content_type", "accept"), list(zip(BODIES, 2 * list(READERS), strict=True)))
def test_a_window_by_group_in_each_format(http, content_type, accept):
    reply = post(http, "rolling_min", BODIES[content_type], content_type, accept, window=2, min_periods=1, by="who")
    assert reply.headers["content-type"].startswith(accept), reply.text
    assert READERS[accept](io.BytesIO(reply.content)).to_dict("list") == {
        "who": FRAME["who"].tolist(),
        "n_rolling_min": [5, 1, 3, 1, 3],
        "n_index": [0, 1, 2, 1, 2],
    }


@pytest.mark.parametrize(("content_type", "accept"), list(zip(BODIES, READERS, strict=False)))
def test_a_table_is_stored_and_read_back(http, content_type, accept):
    http.put("/v1/tensors/tables/t", content=BODIES[content_type], headers={"content-type": content_type})
    reply = http.get("/v1/tensors/tables/t", headers={"accept": accept})
    http.delete("/v1/tensors/tables/t")
    assert READERS[accept](io.BytesIO(reply.content)).to_dict("list") == {"out_0": FRAME["n"].tolist()}


def test_an_echo_has_each_rows_group(http):
    reply = post(http, "cumsum", "who,n\nb,1\n,2\na,3\nb,4\n", by="who", echo="true").json()
    group = reply["outputs"]["group"]
    assert np.ma.array(group["data"], mask=group["mask"]).tolist() == [0, None, 1, 0]
    assert (reply["table"]["by"], reply["table"]["groups"]) == (["who"], ["b", "a"])


def test_a_sheet_is_chosen_in_the_query_and_an_error_lists_them(http):
    book = as_xlsx(Notes=[["words"], ["more"]], Data=[["n"], [2]])
    problem = post(http, "cumsum", book, wire.XLSX).json()
    assert (problem["sheet"], problem["sheets"]) == ("Notes", ["Notes", "Data"])
    assert post(http, "cumsum", book, wire.XLSX, sheet="Data").json()["outputs"]["out"]["data"] == [[2]]


@pytest.mark.parametrize(
    ("op", "query", "message"),
    [
        ("sum", {"by": "who"}, "does not work on groups"),
        ("cumsum", {"by": "who", "dim": 1}, "must run down them"),
        ("cumsum", {"by": "whom"}, "did you mean 'who'"),
        ("cumsum", {"encoding": "klingon"}, "no encoding 'klingon'"),
        ("rolling_mean", {}, "window"),
    ],
)
def test_a_query_that_does_not_fit_is_refused(http, op, query, message):
    reply = post(http, op, CSV, **query)
    assert (reply.status_code, message in reply.json()["detail"]) == (422, True), reply.text


def test_a_window_can_accept_the_rounding_that_an_error_suggests(http):
    text = f"a,b\n{2**53 + 1},0.5\n"
    assert "dtype=float64" in post(http, "rolling_max", text, window=1).json()["detail"]
    assert post(http, "rolling_max", text, window=1, dtype="float64").json()["outputs"]["values"]["data"] == [
        [2**53, 0.5]
    ]


@pytest.mark.full
def test_a_csv_file_of_200_megabytes_works_with_the_default_limits(url):
    rows = np.random.default_rng(0).integers(0, 10**4, (50_000, 8))
    block = pd.DataFrame(rows).to_csv(index=False, header=False).encode()
    copies = 200_000_000 // len(block) + 1
    with httpx.Client(base_url=url, timeout=280) as http:
        reply = post(http, "cummax", b"a,b,c,d,e,f,g,h\n" + block * copies, accept=wire.CSV)
    assert reply.content.count(b"\n") == len(rows) * copies + 1
    assert list(map(int, reply.content[-200:].split()[-1].split(b",")[::2])) == rows.max(axis=0).tolist()


@pytest.mark.full
def test_a_table_is_refused_past_the_services_limits_and_the_next_one_is_served(tmp_path):
    limits = "--memory-limit=256MiB", "--max-inflated-size=1MiB"
    with running_service(tmp_path, *limits) as served, httpx.Client(base_url=served.url, timeout=120) as http:
        zeros = as_parquet(pa.table({"x": np.zeros(1 << 18)}))
        for body, content_type in [(gzip.compress(b"1\n" * 600_000), wire.GZIPPED_CSV), (zeros, wire.PARQUET)]:
            reply = post(http, "cummin", body, content_type)
            assert (reply.status_code, "--max-inflated-size" in reply.text) == (413, True)

        reply = post(http, "cummin", b"1\n" * 10_000_000)
        assert (reply.status_code, reply.json()["needed"] > 256 << 20) == (413, True)
        assert post(http, "cummin", b"1\n" * 100_000).status_code == 200


def test_gzipped_json_lines_are_read_or_the_error_says_how_to_send_them(http):
    body, headers = gzip.compress(LINES), {"content-type": wire.JSON_LINES, "content-encoding": "gzip"}
    reply = http.post("/v1/ops/cummin", content=body, headers={**headers, "accept": wire.CSV})
    assert pd.read_csv(io.BytesIO(reply.content))["n_cummin"].tolist() == FRAME["n"].cummin().tolist()
    for content_type in (wire.GZIPPED_CSV, wire.JSON_LINES):
        assert "Content-Encoding: gzip" in post(http, "cummin", body, content_type).json()["detail"]


@pytest.mark.parametrize("others", [{}, {"n": [2**40, 1, 2], "wide": [0.1, 0.2, 0.3]}], ids=["alone", "beside others"])
@pytest.mark.parametrize("op", ["cummin", "cumsum"])
def test_a_float32_column_stays_float32(http, op, others):
    frame = pd.DataFrame({"x": np.array([52.4, np.nan, 60.5], np.float32), **others})
    body = frame.to_parquet()
    assert post(http, op, body, wire.PARQUET, wire.CSV).text.splitlines()[1].split(",")[0] == "52.4"

    found = pd.read_parquet(io.BytesIO(post(http, op, body, wire.PARQUET, wire.PARQUET).content))
    pd.testing.assert_series_equal(found[f"x_{op}"], getattr(frame["x"], op)(), check_names=False)
    assert not others or found[f"wide_{op}"].tolist() == getattr(frame["wide"], op)().tolist()
    widened = post(http, op, body, wire.PARQUET, wire.PARQUET, dtype="float64")
    assert pd.read_parquet(io.BytesIO(widened.content))[f"x_{op}"].dtype == np.float64


@pytest.fixture
def append(http):
    """Store a CSV file, append a table, and return the reply and the rows that are then stored."""

    def call(first, more, content_type=wire.CSV, **query):
        http.put(path := "/v1/tensors/tables/appended", content=first, headers={"content-type": wire.CSV})
        reply = http.post(path, params=query, content=more, headers={"content-type": content_type})
        stored = http.get(path).json()
        http.delete(path)
        return reply, np.ma.array(stored["data"], float, mask=stored.get("mask", False)).tolist()

    return call


@pytest.mark.parametrize(
    ("more", "content_type"),
    [
        ("date,a,b\n2024-01-04,,400", wire.CSV),
        ("date,a,b\n2024-01-04,NA,400", wire.CSV),
        ("date,a,b\n2024-01-04,NaN,400", wire.CSV),
        ("2024-01-04,,400", wire.CSV),
        ('{"date": "2024-01-04", "a": null, "b": 400}', wire.JSON_LINES),
        (as_parquet(pa.table({"a": [None], "b": [400]})), wire.PARQUET),
        (as_xlsx(A=[["a", "b"], [None, 400]]), wire.XLSX),
    ],
    ids=range(7),
)
def test_an_appended_column_without_values_is_missing(append, more, content_type):
    assert append("date,a,b\n2024-01-01,1,100", more, content_type)[1] == [[1, 100], [None, 400]]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("date,a,b,c\n2024-01-04,,400,7", "gave 3: read 'a', 'b', 'c', and left out 'date' (dates); "),
        ("zip,a,b\n54321,7.5,", "gave 3: read 'zip', 'a', 'b'; "),
        ("zip,a,b\n01234,oops,1", "gave 1: read 'b', and left out 'zip' (codes with leading zeros), 'a' (text); "),
    ],
)
def test_an_append_of_other_columns_names_them_and_stores_nothing(append, more, message):
    reply, rows = append("01234,1.5,2\n12345,3,4", more)
    assert (reply.status_code, rows) == (422, [[1.5, 2], [3, 4]])
    assert message in reply.text
    assert "columns=" in reply.text


@pytest.mark.parametrize(
    ("more", "content_type"),
    [
        ("zip,b,a,note\n01234,4,3,", wire.CSV),
        ("zip,a,b,note\n54321,3,4,", wire.CSV),
        ("B,A\n4,3", wire.CSV),
        ("3,4", wire.CSV),
        ('{"b": 4, "zip": 54321, "a": 3}', wire.JSON_LINES),
        (as_parquet(pa.table({"b": [4], "a": [3]})), wire.PARQUET),
        (as_xlsx(A=[["b", "note", "a"], [4, None, 3]]), wire.XLSX),
    ],
    ids=range(7),
)
def test_an_append_takes_the_columns_that_were_stored(append, more, content_type):
    assert append("zip,a,b,note\n01234,1,2,", more, content_type)[1] == [[1, 2], [3, 4]]


def test_an_append_notes_the_numbers_that_it_leaves_out(append):
    reply, rows = append("a,b\n1,2", "c,a,note,b\n9,3,,4")
    assert rows == [[1, 2], [3, 4]]
    assert reply.json()["table"]["notes"] == ["column 'c' is not appended, since the stored tensor lacks it"]


@pytest.mark.parametrize(
    ("more", "message"),
    [("zip,a,b\n54321,7.5,oops", "column 'b': 'oops' is not a number"), ("zip,a\n54321,7.5", "has no column 'b'")],
)
def test_a_stored_column_that_is_absent_or_has_text_is_refused(append, more, message):
    reply, rows = append("zip,a,b\n01234,1.5,2\n12345,3,4", more)
    assert reply.is_client_error
    assert message in reply.text
    assert rows == [[1.5, 2], [3, 4]]


def test_column_names_last_until_the_tensor_is_replaced(http):
    def send(method, text, **headers):
        return http.request(method, path, content=text, headers={"content-type": wire.CSV, **headers})

    path, key = "/v1/tensors/tables/replaced", {"idempotency-key": "replaced-columns"}
    send("PUT", "a,b\n1,2")
    http.post(path, json=[[3, 4]])
    etag = send("POST", "b,a\n6,5", **key).json()["etag"]
    assert http.get(path).json()["data"] == [[1, 2], [3, 4], [5, 6]]

    send("PUT", "c,a\n1,2")
    assert send("POST", "b,a\n6,5", **key).json()["etag"] == etag
    send("POST", "a,c\n4,3")
    assert http.get(path).json()["data"] == [[1, 2], [3, 4]]

    http.put(path, json=[[1, 2]])
    send("POST", "a,c\n4,3")
    assert http.get(path).json()["data"] == [[1, 2], [4, 3]]


def test_columns_chooses_what_is_appended(append):
    assert append("a,b\n1,2", "y,x\n4,3", columns="x,y")[1] == [[1, 2], [3, 4]]
    assert append("a,b\n1.5,2", "b,zip,a\n,54321,7.5", columns="a,b")[1] == [[1.5, 2], [7.5, None]]


@pytest.mark.parametrize(("method", "path"), [("POST", "ops/cumsum"), ("PUT", "tensors/t"), ("POST", "tensors/t")])
@pytest.mark.parametrize("content_type", [wire.PARQUET, wire.ARROW_FILE])
def test_a_table_without_a_content_type_is_named(http, method, path, content_type):
    body = as_parquet(TABLE) if content_type == wire.PARQUET else as_arrow(TABLE)
    reply = http.request(method, f"/v1/{path}", content=body)
    assert reply.status_code == 400
    assert f"send it as {content_type}" in reply.text
