"""Starting `tensord serve`: its settings, its kernel cache and its errors."""

import signal
import socket
import subprocess

import httpx
import pytest

import tensord as td
from tests.support.services import TENSORD, running_service, wait_for


@pytest.mark.full
def test_a_cold_service_is_alive_before_it_is_ready_and_caches_kernels_for_the_user(tmp_path):
    home = tmp_path / "home"
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache"), "TENSORD_CACHE_DIR": ""}

    def cached():
        return {path.name: path.stat().st_mtime_ns for path in home.rglob("*.nbc")}

    with running_service(tmp_path, env=env) as served, httpx.Client(base_url=served.url, timeout=60) as http:
        assert (http.get("/healthz").status_code, http.get("/readyz").status_code) == (200, 503)
        wait_for(lambda: http.get("/readyz").status_code == 200)
    first = cached()
    assert any("cummin_float32" in name for name in first)
    assert not any("complex" in name for name in first)
    assert not any("cummin" in file.name for file in (tmp_path / "data").rglob("*"))

    with running_service(tmp_path, env=env) as served:
        wait_for(lambda: httpx.get(f"{served.url}/readyz", timeout=60).status_code == 200)
    assert cached() == first

    for damaged in home.rglob("*cummin_int64*"):
        damaged.write_bytes(damaged.read_bytes()[:50])
    with running_service(tmp_path, env=env) as served, td.connect(served.url) as service:
        assert service.call("cummin", x=[2, 1], dim=0).indices.tolist() == [0, 1]


@pytest.mark.full
def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    with (
        running_service(tmp_path, env={"TENSORD_CACHE_DIR": str(tmp_path / "file")}) as served,
        td.connect(served.url) as service,
    ):
        assert service.call("cumsum", x=[1, 2], dim=0).tolist() == [1, 3]
    assert "TENSORD_CACHE_DIR" in served.log.read_text()


def test_a_flag_wins_over_its_variable_and_ctrl_c_ends_quietly(tmp_path):
    with running_service(tmp_path, "--threads=3", f"--data-dir={tmp_path}/a/b", env={"TENSORD_THREADS": "5"}) as served:
        assert httpx.get(f"{served.url}/v1/devices", timeout=60).json()["devices"][0]["threads"] == 3
        served.process.send_signal(signal.SIGINT)
        served.process.wait(60)
    assert (tmp_path / "a/b").is_dir()
    assert "Traceback" not in served.log.read_text()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--port={taken}", "cannot listen on 127.0.0.1"),
        ("--port=70000", "the setting port is '70000'"),
        ("--max-body-size=lots", "the setting max_body_size is 'lots'"),
        ("--data-dir={folder}/file/below", "as the data directory"),
    ],
)
def test_a_service_that_cannot_start_says_why(tmp_path, flag, message):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port=0", f"--data-dir={tmp_path}", flag.format(taken=taken.getsockname()[1], folder=tmp_path)]
        done = subprocess.run([*TENSORD, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr
