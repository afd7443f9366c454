"""The programs that these tests need. `scripts/install-tools` brings them."""

import os
import shutil
import subprocess

import pytest

from tests.support.services import ROOT

_PATH = os.pathsep.join([str(ROOT / "build/tools/bin"), os.environ["PATH"], "/usr/sbin"])


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find(name):
    return shutil.which(name, path=_PATH)


def tool(name):
    return find(name) or unavailable(f"{name} is not installed; scripts/install-tools brings it")


def works(*command):
    return bool(find(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout
