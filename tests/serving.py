"""Real processes for the tests."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parent.parent
SEATTLE = ROOT / "examples" / "seattle-weather.csv"
TENSORD = [sys.executable, "-m", "tensord"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def wait_until_ready(url):
    """Until then, the warm-up has tensors of its own."""

    def is_ready():
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200

    wait_for(is_ready)


def memory(url, device="cpu"):
    """A device's figures in `/v1/devices`."""
    with urllib.request.urlopen(f"{url}/v1/devices") as reply:
        return next(entry["memory"] for entry in json.load(reply)["devices"] if entry["name"] == device)


@contextmanager
def running_service(folder, *flags, env=None, command=(*TENSORD, "serve")):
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
