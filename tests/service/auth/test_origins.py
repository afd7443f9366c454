"""The hosts and origins that a service without keys accepts."""

import subprocess

import pytest

from tests.support.callers import refusal, shared
from tests.support.services import TENSORD


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({"host": "localhost:1"}, True),
        ({"host": "[::1]:8470"}, True),
        ({"host": "LOCALHOST", "origin": "http://localhost"}, True),
        ({"host": "evil.example"}, False),
        ({"host": "127.0.0.1.evil.example"}, False),
        ({"host": "localhost@evil.example"}, False),
        ({"host": "192.0.2.1"}, False),
        ({"host": "evil.example", "origin": "http://evil.example"}, False),
        ({"origin": "https://evil.example"}, False),
        ({"origin": "http://127.0.0.1:1"}, False),
        ({"origin": "null"}, False),
    ],
)
def test_without_keys_a_foreign_host_or_origin_is_refused(http, team, headers, is_allowed):
    assert http.post("/v1/run", json={}, headers=headers).status_code == (200 if is_allowed else 403)
    assert team.ann.run(headers=headers).status_code == 200


def test_without_keys_it_does_not_listen_beyond_loopback(tmp_path):
    """The refusal comes before any socket is bound."""
    flags = "--host", "0.0.0.0", "--port", "0", "--data-dir", tmp_path
    done = subprocess.run([*TENSORD, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "--keys-file, or else --open-to-anyone" in done.stderr


@pytest.mark.full
def test_an_open_service_takes_addresses_and_the_names_that_it_is_given(tmp_path):
    with shared(tmp_path, "--open-to-anyone", "--allowed-hosts", "gpu.lab, Other") as served:
        hosts = "192.0.2.1:8470", "gpu.lab", "other:1", "evil.example"
        assert [served.anyone.run(headers={"host": host}).status_code for host in hosts] == [200, 200, 200, 403]
        assert refusal(served.anyone.run(headers={"origin": "http://evil.example"})) == (403, "forbidden")
