"""What Windows and macOS need, simulated on Linux. `scripts/lint` also checks the source against Windows's types."""

import errno
import fcntl
import os
import resource
import signal
import sqlite3
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import tensord as td
from tensord._cli.outputs import atomic_write
from tensord.spec import durability
from tensord_service import process
from tensord_service.auth import certificates, keys
from tests.deploy.tools import output
from tests.support.services import ROOT, Cluster, running_service

WITHOUT_UNIX = [sys.executable, ROOT / "tests/support/without_unix.py"]
F_FULLFSYNC = 51  # in macOS's <sys/fcntl.h>


def test_keys_are_added_and_revoked_without_file_owners(tmp_path, monkeypatch):
    for name in ("fchown", "fchmod"):
        monkeypatch.delattr(os, name)
    file = tmp_path / "keys"
    made = [keys.add(file, tenant) for tenant in ("ann", "bob")]
    keys.revoke(file, "ann")
    assert [bool(keys.Keyring(file).find(key)) for key in made] == [False, True]


@pytest.mark.full
def test_a_checkpoint_goes_through_a_service_without_unix_calls(tmp_path):
    x = np.arange(500_000)
    safetensors.numpy.save_file({"x": x}, tmp_path / "in")
    with running_service(tmp_path, command=(*WITHOUT_UNIX, "serve")) as served:
        for command, file in (("push", "in"), ("pull", "out")):
            output(*WITHOUT_UNIX, command, tmp_path / file, "--url", served.url)
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "out")["x"], x)
    assert (served.process.returncode, "Traceback" in served.log.read_text()) == (0, False)


@pytest.mark.full
def test_a_worker_runs_and_stops_cleanly_without_unix_calls(tmp_path):
    with Cluster(tmp_path, "--local-elements=0", workers=0) as cluster:
        worker = cluster.start_worker("windows", command=WITHOUT_UNIX)
        with td.connect(cluster.url) as service:
            assert service.call("cumsum", x=[1, 2], dim=0).tolist() == [1, 3]
        worker.process.send_signal(signal.SIGINT)
        assert worker.process.wait(60) == 0
        assert cluster.failures() == []


@pytest.fixture
def macos(monkeypatch):
    """The paths that got F_FULLFSYNC, and those that got only fsync. Set `error` to make the former fail."""
    calls = SimpleNamespace(full=[], plain=[], error=None)

    def path_of(descriptor):
        return Path(os.readlink(f"/proc/self/fd/{descriptor}"))

    def control(descriptor, command):
        assert command == F_FULLFSYNC
        if calls.error:
            raise OSError(calls.error, os.strerror(calls.error))
        calls.full.append(path_of(descriptor))

    monkeypatch.setattr(durability, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.plain.append(path_of(descriptor)))
    return calls


def test_on_macos_a_stored_tensor_and_its_index_are_fully_synced(macos, tmp_path, monkeypatch):
    databases, connect = [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: databases.append(connect(*a, **k)) or databases[-1])
    with td.embedded(data_dir=tmp_path) as service:
        service.tensors["w"] = [1, 2]
        assert databases[0].execute("PRAGMA fullfsync").fetchone() == (1,)
    assert (macos.full[-2:], macos.plain) == ([*(tmp_path / "tensors").iterdir(), tmp_path / "tensors"], [])


def test_on_macos_keys_certificates_and_output_files_are_fully_synced(macos, tmp_path):
    keys.add(tmp_path / "keys", "ann")
    certificates.create(tmp_path / "tls")
    with atomic_write(tmp_path / "out") as file:
        file.write(b"data")
    synced = [path.suffix or path for path in macos.full]
    assert synced == [".new", tmp_path, ".pem", ".pem", ".pem", tmp_path / "tls", ".partial", tmp_path]
    assert macos.plain == []


def test_on_macos_fsync_is_used_only_where_a_full_sync_is_not_supported(macos, tmp_path):
    macos.error = errno.ENOTSUP
    keys.add(tmp_path / "keys", "ann")
    assert macos.plain == [tmp_path / "keys.new", tmp_path]

    macos.error = errno.EIO
    with pytest.raises(td.StorageError):
        keys.add(tmp_path / "keys", "bob")


def test_the_open_file_limit_is_raised_where_the_hard_limit_is_refused(monkeypatch):
    limits = [(256, 2**63 - 1)]

    def set_limit(kind, wanted):
        if wanted[0] > 24_576:
            raise ValueError("current limit exceeds maximum limit")
        limits.append(wanted)

    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    process._raise_open_file_limit()
    assert limits[-1][0] == 10_240
