"""The keys file, and the commands that add, list and revoke keys."""

import re
import stat

import numpy as np
import pytest

import tensord as td
from tests.support.callers import Caller, keys, shared


def test_keys_are_added_listed_and_revoked_while_the_service_runs(team):
    file = team.keys_file
    first, second = (keys("add", "cat", file=file).stdout for _ in range(2))
    assert re.fullmatch(r"\S{50,}\n", first)
    with Caller(team.url, first.strip()) as one, Caller(team.url, second.strip()) as two:
        assert one.save("w", np.ones(2)).status_code == 201
        assert two.names() == ["w"]
        ids = [line.split()[0] for line in keys("list", file=file).stdout.splitlines() if "\tcat\t" in line]
        assert keys("revoke", ids[0], file=file).returncode == 0
        assert [caller.get("/v1/ops").status_code for caller in (one, two)] == [401, 200]
        assert keys("revoke", "cat", file=file).returncode == 0
        assert [caller.get("/v1/ops").status_code for caller in (two, team.ann)] == [401, 200]
    with td.connect(team.url, api_key=keys("add", "cat", file=file).stdout.strip()) as again:
        assert list(again.tensors) == ["w"]
    assert not any(key[16:] in file.read_text() for key in team.keys.values())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    for words, message in ((("revoke", "dog"), "no such key"), (("add", "a b"), "cannot name a tenant")):
        done = keys(*words, file=file)
        assert (done.returncode > 0, done.stdout, message in done.stderr) == (True, "", True)


def test_a_keys_file_that_is_edited_damaged_or_gone_lets_no_one_else_in(team):
    file, whole = team.keys_file, team.keys_file.read_bytes()
    try:
        for content, status in (
            (b"\xef\xbb\xbf# ours\r\n\r\nnonsense\r\n" + whole.replace(b"\n", b"  \r\n"), 200),
            (whole.decode().encode("utf-16"), 401),
            (b"", 401),
        ):
            file.write_bytes(content)
            assert [caller.get("/v1/ops").status_code for caller in (team.ann, team.anyone)] == [status, 401]
        file.unlink()
        assert [caller.get("/v1/ops").status_code for caller in (team.ann, team.anyone)] == [401, 401]
    finally:
        file.write_bytes(whole)
        file.chmod(0o600)


@pytest.mark.full
def test_what_was_stored_without_keys_is_the_tenant_defaults(tmp_path):
    with shared(tmp_path) as served:
        served.anyone.save("w", np.arange(3))
    with shared(tmp_path, tenants=("default", "ann")) as served:
        assert (served.default.names(), served.ann.names()) == (["w"], [])
