"""What `tritonclient` would never send."""

import json

import pytest

X = {"name": "x", "datatype": "INT16", "shape": [2]}
BINARY = {**X, "parameters": {"binary_data_size": 4}}


def post(http, document, data=None, **headers):
    text = json.dumps(document).encode()
    headers = ({} if data is None else {"inference-header-content-length": str(len(text))}) | headers
    return http.post("/v2/models/negative/infer", content=text + (data or b""), headers=headers)


def test_a_plain_request_gets_flat_json_and_may_nest_its_data(http):
    reply = post(http, {"inputs": [{**X, "shape": [2, 1], "data": [[1], [2]]}]}, **{"accept-encoding": "gzip;q=0"})
    assert (reply.headers["content-type"], "content-encoding" in reply.headers) == ("application/json", False)
    assert reply.json() == {
        "model_name": "negative",
        "model_version": "1",
        "outputs": [{"name": "out", "datatype": "INT16", "shape": [2, 1], "data": [-1, -2]}],
    }


@pytest.mark.parametrize(
    ("document", "data", "words"),
    [
        ([], None, "expected a JSON object"),
        ({"input": []}, None, "has no field 'input'"),
        ({"inputs": [3]}, None, "each input is an object with a name"),
        ({"inputs": [X]}, None, "input 'x': it needs either data or"),
        ({"inputs": [{**X, "data": [1, 2]}] * 2}, None, "the input 'x' is given twice"),
        ({"inputs": [{**X, "data": [1]}]}, None, "disagrees with its data"),
        ({"inputs": [{**X, "data": [1, 70000]}]}, None, "does not fit int16"),
        ({"inputs": [{**X, "data": [1, 2], "datatype": "BYTES"}]}, None, "datatype 'BYTES' is not supported"),
        ({"inputs": [{**X, "data": [], "shape": [-1]}]}, None, "not a list of sizes"),
        ({"inputs": [BINARY]}, None, "0 bytes are left"),
        ({"inputs": [BINARY]}, b"123", "3 bytes are left"),
        ({"inputs": [BINARY]}, b"12345", "1 bytes more than"),
        ({"inputs": [{**BINARY, "shape": [3]}]}, b"1234", "needs 6 bytes"),
        ({"inputs": [BINARY], "parameters": {"x": 1}}, b"1234", "given twice"),
        ({"inputs": [BINARY], "parameters": {"timeout": -1}}, b"1234", "microseconds"),
        ({"inputs": [BINARY], "parameters": {"complex_pairs": "x"}}, b"1234", "must be FP32 or FP64"),
        ({"inputs": [BINARY], "parameters": {"device": 3}}, b"1234", "device"),
    ],
)
def test_a_faulty_request_is_refused_in_the_protocols_form(http, document, data, words):
    reply = post(http, document, data)
    assert (reply.status_code in (400, 422), list(reply.json())) == (True, ["error"])
    assert words in reply.json()["error"]


@pytest.mark.parametrize(
    ("length", "status"), [("-1", 422), ("x", 422), ("9999", 400), ("99999999999", 413), ("0", 400)]
)
def test_a_wrong_header_length_is_refused(http, length, status):
    assert (
        post(http, {"inputs": [BINARY]}, b"1234", **{"inference-header-content-length": length}).status_code == status
    )


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/models/abs/infer", 405),
        ("POST", "/v2/models/abs", 405),
        ("GET", "/v2/models/", 404),
        ("GET", "/v2/logging", 404),
    ],
)
def test_other_routes_are_refused_in_that_form_too(http, method, path, status):
    reply = http.request(method, path)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])
