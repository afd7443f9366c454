"""A body that is sent as a list of its parts."""

import pytest

from tensord._http import parts
from tensord.spec.wire.raw import Body
from tests.support.callers import refusal, shared

IN_PARTS = {"tensord-body-parts": "join"}


def keep(http, tensor):
    return http.post("/v1/run", json={"inputs": {"x": tensor}, "keep": ["x"]}).json()["kept"]["x"]["ref"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("parts"), tenants=("ann", "bob")) as service:
        yield service


def test_the_parts_are_joined_in_order_and_belong_to_their_tenant(served):
    start, two, end = (keep(served.ann, {"dtype": "uint8", "data": [*text]}) for text in (b'{"x": [1', b",2", b"]}"))
    listing = {"refs": [start, two, two, end]}
    assert served.ann.post("/v1/ops/sum", json=listing, headers=IN_PARTS).json()["outputs"]["out"]["data"] == 5
    assert refusal(served.bob.post("/v1/ops/sum", json=listing, headers=IN_PARTS)) == (404, "not_found")


@pytest.mark.parametrize(
    "tensor", [[1, 2], {"dtype": "uint8", "data": [[1]]}, {"dtype": "uint8", "data": [1], "mask": [True]}]
)
def test_a_part_must_be_plain_bytes(served, tensor):
    reply = served.ann.post("/v1/ops/sum", json={"refs": [keep(served.ann, tensor)]}, headers=IN_PARTS)
    assert (reply.status_code, "uint8 tensor of one dim" in reply.text) == (422, True)


@pytest.mark.parametrize("listing", [{}, {"refs": "a"}, {"refs": [1]}, {"refs": [], "more": 1}])
def test_a_malformed_listing_is_refused(served, listing):
    assert refusal(served.ann.post("/v1/ops/sum", json=listing, headers=IN_PARTS)) == (422, "invalid_argument")


def test_chunks_of_any_size_are_split_without_loss():
    chunks = [bytes([number]) * size for number, size in enumerate([1, 0, 1535, 1536, 5000, 3])]
    found = list(parts.split(Body.from_chunks(chunks), 2048))
    assert b"".join(found) == b"".join(chunks)
    assert max(parts.upload_request(part).body.size for part in found) <= 2048
