"""Start real services and clusters for the tests, and inspect their processes."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

ROOT = Path(__file__).parents[2]
SEATTLE = ROOT / "examples" / "seattle-weather.csv"
CHUNK_SIZE = 5  # the elements in one chunk on the shared cluster
TENSORD = [sys.executable, "-m", "tensord"]
UNCOLLECTED = [sys.executable, "-c", "import gc; gc.disable(); import tensord.__main__"]  # what a cycle holds, stays


def wait_for(condition, seconds=120, interval=0.02):
    """Call `condition` until it gives a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(interval)
    return found


def wait_until_ready(url):
    """Wait for `/readyz`. Before that, the warm-up's tensors show in the memory figures."""

    def is_ready():
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200

    wait_for(is_ready)


def memory(url, device="cpu"):
    """Return a device's memory figures from `/v1/devices`."""
    with urllib.request.urlopen(f"{url}/v1/devices") as reply:
        return next(entry["memory"] for entry in json.load(reply)["devices"] if entry["name"] == device)


def peak(process, *, reset=False):
    """Return a process's peak resident memory in bytes."""
    if reset:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


def tree_memory(process):
    """Return the bytes that a process and its descendants have in memory, with each shared page counted once."""
    root = psutil.Process(process.pid)
    return sum(member.memory_full_info().pss for member in (root, *root.children(recursive=True)))


def worker_of(served, tenant="default"):
    """Return a tenant's current worker process, which the service's log names."""

    def find():
        lines = [json.loads(line) for line in served.log.read_text().splitlines() if "process started" in line]
        pids = [line["pid"] for line in lines if line["tenant"] == tenant and is_alive(line["pid"])]
        return pids and psutil.Process(pids[-1])

    return wait_for(find, 60)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def running_service(folder, *flags, env=None, command=(*TENSORD, "serve")):
    """Start `tensord serve` on a free loopback port, and yield its `url`, `log` and `process`."""
    log = folder / "service.log"
    defaults = {"TENSORD_HOST": "127.0.0.1", "TENSORD_PORT": "0", "TENSORD_DATA_DIR": str(folder / "data")}
    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, *flags], stdout=file, stderr=file, env={**os.environ, **defaults, **(env or {})}
        )

    def listening():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (\S+)\n", log.read_text())

    try:
        yield SimpleNamespace(url=wait_for(listening)[1], log=log, process=process)
    finally:
        process.terminate()
        process.wait(60)


class Cluster:
    """A Dask scheduler, Dask workers and an API server, each in a process. `flags` go to the API server."""

    def __init__(self, folder, *flags, workers=2, worker_flags=(), env=None, key="none", api_command=TENSORD):
        self.folder, self.workers, self._worker_flags, self._env = folder, {}, worker_flags, env or {}
        self.key = key
        with ExitStack() as self._running:
            self.address = "127.0.0.1:0"
            self.start_scheduler()
            for number in range(workers):
                self.start_worker(f"worker-{number}", wait=False)
            self.api = self._running.enter_context(
                running_service(folder, "--scheduler", self.address, *flags, env=env, command=(*api_command, "serve"))
            )
            self.url = self.api.url
            wait_for(lambda: len(self.listed_workers()) == workers)
            if workers:
                wait_until_ready(self.url)
            self._running = self._running.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._running.close()

    def start_scheduler(self):
        self.scheduler = self._start("scheduler", ["scheduler", "--port", self.address.rpartition(":")[2]])
        self.address = wait_for(lambda: self.scheduler.said(r"listening on tcp://(\S+)\n"))[1]

    def start_worker(self, name, *flags, wait=True, env=None, command=TENSORD):
        identity = ["--scheduler", self.address, "--name", name, "--spill-dir", self.folder / "spill"]
        worker = self.workers[name] = self._start(
            name, ["worker", *identity, *self._worker_flags, *flags], env, command
        )
        if wait:
            wait_for(lambda: worker.said("joined") and name in self.listed_workers())
        return worker

    def kill(self, name):
        process = self.workers.pop(name).process
        process.kill()
        process.wait()

    def listed_workers(self, key=None):
        """Return the Dask workers in `/v1/devices`, by name."""
        asking = urllib.request.Request(
            f"{self.url}/v1/devices", headers={"authorization": f"Bearer {key or self.key}"}
        )
        with urllib.request.urlopen(asking) as reply:
            return {worker["name"]: worker for worker in json.load(reply)["workers"]}

    def failures(self):
        """Return the lines of the processes' logs that have a traceback."""
        lines = [line for log in self.folder.glob("*.log") for line in log.read_text().splitlines()]
        return [line for line in lines if "Traceback" in line]

    def _start(self, name, words, env=None, command=TENSORD):
        log = self.folder / f"{name}.log"
        with log.open("w") as file:
            environment = {**os.environ, **self._env, **(env or {})}
            process = subprocess.Popen([*command, *words], stdout=file, stderr=file, env=environment)
        self._running.callback(process.wait)
        self._running.callback(process.kill)

        def said(pattern):
            has_ended, found = process.poll() is not None, re.search(pattern, log.read_text())
            assert found or not has_ended, log.read_text()
            return found

        return SimpleNamespace(process=process, log=log, said=said)
