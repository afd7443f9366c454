"""Two ways to build the CPU image and make a container of it: with Docker, and with no engine or registry of images."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tomllib

import psutil

from tests.deploy.tools import output, tool, unavailable
from tests.support.services import ROOT


class Docker:
    def __init__(self, cleanup, folder):
        self._cleanup, self._name = cleanup, f"tensord-test-{secrets.token_hex(4)}"
        output("docker", "build", "--target=cpu", f"--tag={self._name}", ROOT)
        cleanup.callback(output, "docker", "image", "rm", self._name)
        self.config = json.loads(output("docker", "image", "inspect", self._name))[0]["Config"]
        self.in_image = ["docker", "run", "--rm", self._name]
        self.in_container = ["docker", "exec", self._name]

    def start(self):
        """Runs the image's own command, and gives the URL."""
        output("docker", "run", "--detach", f"--name={self._name}", "--publish=127.0.0.1::8470", self._name)
        self._cleanup.callback(output, "docker", "rm", "--force", self._name)
        return f"http://{output('docker', 'port', self._name, '8470').strip()}"


class Buildah:
    def __init__(self, cleanup, folder):
        if os.geteuid():
            unavailable("building the image needs a Docker engine, or else root")
        self._cleanup = cleanup
        self._buildah = [tool("buildah"), "--storage-driver=vfs", f"--root={folder}/store", f"--runroot={folder}/run"]
        cleanup.callback(shutil.rmtree, folder)  # some gigabytes
        self._make_base(folder / "base")
        _download_wheels(folder / "wheels")

        arguments = ("BASE=localhost/base", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
        flags = [f"--volume={folder}/wheels:/wheels:ro", *(f"--build-arg={argument}" for argument in arguments)]
        # The other format has no health check.
        self._run(
            "build", "--isolation=chroot", "--pull=never", "--format=docker", "--target=cpu", "--tag=cpu", *flags, ROOT
        )
        self.config = json.loads(self._run("inspect", "--type=image", "cpu"))["Docker"]["config"]
        self._name = self._run("from", "--pull=never", "localhost/cpu").strip()
        self.in_image = self.in_container = [*self._buildah, "run", "--isolation=chroot", self._name, "--"]

    def start(self):
        """A chroot has the machine's own network, so the service moves to a free port on loopback."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._run("config", "--env=TENSORD_HOST=127.0.0.1", f"--env=TENSORD_PORT={port}", self._name)
        process = self._cleanup.enter_context(subprocess.Popen([*self.in_container, *self.config["Cmd"]]))
        self._cleanup.callback(self._stop_service, psutil.Process(process.pid))
        return f"http://127.0.0.1:{port}"

    def _stop_service(self, buildah):
        """The service is the innermost process with its command. Above it are buildah's, and below it its workers."""
        command = self.config["Cmd"][-1]
        [child for child in buildah.children(recursive=True) if child.cmdline()[-1] == command][-1].terminate()

    def _make_base(self, root):
        output(tool("debootstrap"), "--variant=minbase", "--include=python3,python3-venv", "bookworm", root)
        name = self._run("from", "scratch").strip()
        self._run("add", name, root, "/")
        self._run("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", name)
        self._run("commit", "--rm", name, "base")

    def _run(self, *words):
        return output(*self._buildah, *words)


def _download_wheels(folder):
    """For Debian 12's Python."""
    builders = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    flags = [f"--dest={folder}", "--python-version=3.11", "--only-binary=:all:", "--constraint=constraints.txt"]
    output(sys.executable, "-m", "pip", "download", *flags, *builders, ".[cluster]", cwd=ROOT)
