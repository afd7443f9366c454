"""Each representation of a stored tensor or a saved program has its own strong ETag, as RFC 9110 requires."""

import itertools

import pytest

FORMATS = ["application/json", "application/x-safetensors", "application/x-npy", "text/csv"]
REPRESENTATIONS = list(itertools.product(FORMATS, [{}, {"index": "0"}, {"index": "1"}]))
TARGET = "/v1/tensors/etags"


@pytest.fixture
def version(http):
    yield http.put(TARGET, json=[[1, 2], [3, 4]]).headers["etag"]
    http.delete(TARGET)


def read(http, representation, method="GET", **headers):
    media, query = representation
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return http.request(method, TARGET, params=query, headers={"accept": media, **headers})


def test_only_the_same_representation_is_not_modified(http, version):
    etags = [read(http, one).headers["etag"] for one in REPRESENTATIONS]
    assert len({version, *etags}) == len(REPRESENTATIONS) + 1

    for representation, etag in zip(REPRESENTATIONS, etags, strict=True):
        others = ", ".join(other for other in etags if other != etag)
        assert read(http, representation, if_none_match=others).status_code == 200
        assert read(http, representation, "HEAD").headers["etag"] == etag
        for held in (f"{others}, W/{etag}", version, "*"):
            reply = read(http, representation, if_none_match=held)
            assert (reply.status_code, reply.headers["etag"]) == (304, etag)
            assert "accept" in reply.headers["vary"].split(", ")


def test_one_etag_stands_for_the_same_bytes_whatever_encoding_is_accepted(http, version):
    replies = [read(http, REPRESENTATIONS[0], accept_encoding=name) for name in ("gzip", "identity")]
    assert (
        len({(reply.headers["etag"], reply.headers.get("content-encoding"), reply.content) for reply in replies}) == 1
    )


@pytest.mark.parametrize("representation", REPRESENTATIONS[::4], ids=str)
def test_any_representations_etag_guards_a_write_to_its_version(http, version, representation):
    old = read(http, representation).headers["etag"]
    assert read(http, REPRESENTATIONS[-1], if_match=old).status_code == 200
    assert http.put(TARGET, json=[[5], [6]], headers={"if-none-match": old}).status_code == 412
    assert http.put(TARGET, json=[[5], [6]], headers={"if-match": old}).status_code == 200

    assert read(http, representation, if_none_match=f"{old}, {version}").status_code == 200
    for method in ("GET", "PUT", "DELETE"):
        assert http.request(method, TARGET, json=[7], headers={"if-match": old}).status_code == 412


@pytest.mark.parametrize(("header", "status"), [("if-match", 200), ("if-none-match", 412)])
def test_a_condition_may_be_spread_over_several_lines(http, version, header, status):
    assert http.put(TARGET, json=[1], headers=[(header, version), (header, '"other"')]).status_code == status


def test_a_programs_source_and_description_have_different_etags(http):
    target, source = "/v1/programs/etags", {"source": "true"}
    http.put(target, json={"inputs": {"x": {"dtype": "int64", "shape": [1]}}, "fetch": ["x"]})
    etags = [http.get(target, params=query).headers["etag"] for query in ({}, source)]
    statuses = [
        http.get(target, params=query, headers={"if-none-match": etag}).status_code
        for query in ({}, source)
        for etag in etags
    ]
    assert statuses == [304, 200, 200, 304]
    assert http.delete(target, headers={"if-match": etags[1]}).status_code == 204
