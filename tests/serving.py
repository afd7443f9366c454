"""Real processes for the tests."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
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


@contextmanager
def running_service(folder, *flags, env=None, command=(*TENSORD, "serve")):
    log = folder / "service.log"
    defaults = {"TENSORD_HOST": "127.0.0.1", "TENSORD_PORT": "0", "TENSORD_DATA_DIR": str(folder / "data")}
    with log.open("w") as file:
        process = subprocess.Popen([*command, *flags], stderr=file, env={**os.environ, **defaults, **(env or {})})

    def listening():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (\S+)\n", log.read_text())

    try:
        yield SimpleNamespace(url=wait_for(listening)[1], log=log, process=process)
    finally:
        process.terminate()
        process.wait(60)
