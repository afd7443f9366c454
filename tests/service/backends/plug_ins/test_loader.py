"""What stops the start."""

import os
import subprocess
import sys

import pytest

from tensord.spec.buffers import BufferPool
from tensord.spec.errors import StartupError
from tensord_service.backends import installed
from tests.support.services import TENSORD
from tests.support.sites import install, on_path


def declaring(key="PrivateUse1", rest='namespace="numpy"'):
    return f'device = Device(key="{key}", {rest})'


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    def start():
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(StartupError) as raised:
            installed.backends(BufferPool(0))
        return str(raised.value)

    yield start
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("a", "import nowhere", "No module named 'nowhere'"),
        ("a", "", "has no attribute 'device'"),
        ("a", "device = 7", "it is 7, not a tensord_service.plug_in.Device"),
        ("a", declaring("CUDA"), "its key is 'CUDA', not one of PrivateUse1"),
        ("a", declaring(rest=""), "it needs a namespace, or else kernels and from_numpy"),
        ("a", declaring(rest="kernels={'abs': abs}"), "it needs a namespace, or else kernels and from_numpy"),
        ("a", declaring(rest="namespace='nowhere.api'"), "its namespace needs nowhere, which is not installed"),
        ("a", declaring(rest="namespace=abs"), "not the name of one"),
        ("a", declaring(rest="namespace='numpy', kernels={'cumin': abs}"), "'cumin', which is no op"),
        ("a", declaring(rest="namespace='numpy', kernels={'grad': abs}"), "grad, which the service runs itself"),
        ("a", declaring(rest="namespace='numpy', kernels={'abs': 1}"), "its abs is 1, not a function"),
        ("a", declaring(rest="namespace='numpy', dtypes=['float8']"), "'float8' is not a dtype"),
        *[(name, declaring(), "a built-in device has that name") for name in ("cpu", "cuda", "xla")],
        ("cuda:1", declaring(), "a name must start with a lowercase letter"),
    ],
)
def test_a_broken_package_is_named(tmp_path, refusal, name, source, reason):
    install(tmp_path, "broken", source, **{name: "device"})
    message = refusal()
    assert reason in message
    assert message.endswith("fix or uninstall the package broken")


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        (["a1", "b1"], "the package package0 has taken PrivateUse1; fix or uninstall the package package1"),
        (["a1", "a2"], "has taken that name"),
        (
            ["a1", "b2", "c3", "d1"],
            "which package0, package1, package2 have taken; fix or uninstall the package package3",
        ),
    ],
)
def test_what_is_taken_cannot_be_claimed(tmp_path, refusal, claims, reason):
    for position, (name, key) in enumerate(claims):
        install(tmp_path, f"package{position}", declaring(f"PrivateUse{key}"), **{name: "device"})
    assert reason in refusal()


def test_the_command_says_so_and_ends(tmp_path):
    install(tmp_path, "broken", "import nowhere", a="device")
    command = [*TENSORD, "serve", "--host=127.0.0.1", "--port=0", f"--data-dir={tmp_path}"]
    done = subprocess.run(command, env={**os.environ, **on_path(tmp_path)}, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "cannot load the device a" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
