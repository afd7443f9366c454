"""`docker compose up` without an engine: each service's own command and environment, as real processes.

A container is a test host and a bubblewrap sandbox. It has its volumes at their own paths, and the names of the
services that share a network with it. The checkout and this Python stand in for the image's packages.
"""

import json
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import psutil

from tensord_service.backends.kernel_cache import cache_directory
from tests.deploy import config_files
from tests.deploy.tools import tool, unavailable
from tests.support.services import ROOT, wait_for

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys", sys.base_prefix, sys.prefix, ROOT)
_SANDBOX = ["--unshare-user", "--unshare-pid", "--unshare-uts", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]


class Container:
    def __init__(self, folder, name, service, host):
        self.name, self.service, self.host, self.process = name, service, host, None
        self._volumes, self.hosts_file, self.log = folder / "volumes", folder / f"{name}.hosts", folder / f"{name}.log"
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        if "build" in service:
            self.image = config_files.image(service["build"]["target"])
        else:
            self.image = config_files.Image(entrypoint=[str(Path(tool("prometheus")).resolve())], user="65534:65534")

    def start(self):
        command = [*self.image.entrypoint, *(self.service.get("command") or self.image.command)]
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*self._sandbox(), *command], stdout=log, stderr=log)

    def exec(self, *command):
        return subprocess.run([*self._sandbox(), *command], capture_output=True, text=True, timeout=120)

    def stop(self):
        """Gives the exit status."""
        [init] = psutil.Process(self.process.pid).children()
        [main] = init.children()
        main.terminate()
        return self.process.wait(60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def listening(self):
        """The ports that are open on its host."""
        rows = self.host.run(tool("ss"), "--listening", "--tcp", "--numeric", "--no-header").splitlines()
        return {int(row.split()[3].rpartition(":")[2]) for row in rows}

    def _sandbox(self):
        environment = self.image.environment | self.service.get("environment", {})
        environment |= {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": "/tmp"}
        environment["PYTHONPATH"] = f"{ROOT / 'client'}:{ROOT / 'service'}"
        hostname = "machine" if self.service.get("network_mode") == "host" else self.name
        user, group = self.image.user.split(":")
        words = [*_SANDBOX, "--uid", user, "--gid", group, "--hostname", hostname, "--tmpfs", "/tmp", "--chdir", "/"]
        for path in (*_SYSTEM, *self.image.entrypoint):
            words += ["--ro-bind-try", path, path]
        for target, source in {**self.image.files, "/etc/hosts": self.hosts_file}.items():
            words += ["--ro-bind", source, target]
        if kernels := environment.get("TENSORD_CACHE_DIR"):
            words += ["--bind", cache_directory(""), kernels]
        for volume in self.service.get("volumes", ()):
            source = volume["source"]
            if volume["type"] == "volume":
                (source := self._volumes / source).mkdir(parents=True, exist_ok=True)
            words += ["--ro-bind" if volume.get("read_only") else "--bind", source, volume["target"]]
        words += ["--remount-ro", "/", "env", "-i", *(f"{name}={value}" for name, value in environment.items())]
        return [*self.host.enter, tool("bwrap"), *words]


class Stack:
    """`stack[SERVICE]` is its first container."""

    def __init__(self, cleanup, folder, machine, config):
        trial = [*machine.enter, tool("bwrap"), "--ro-bind", "/", "/", *_SANDBOX, "true"]
        if (refusal := subprocess.run(trial, capture_output=True, text=True)).returncode:
            unavailable(f"this machine allows no sandbox: {refusal.stderr.strip()}")
        self.machine, self.volumes, self.containers = machine, folder / "volumes", {}
        self._cleanup, self._folder = cleanup, folder
        for name, network in config["networks"].items():
            machine.add_network(name, internal=network.get("internal", False))
        for name, service in config["services"].items():
            for _ in range(service.get("scale", 1)):
                on_the_host = service.get("network_mode") == "host"
                self.add(name, service, machine if on_the_host else machine.add_host(*service.get("networks", ())))
        self._name_hosts()
        self._up(config["services"])

    def __getitem__(self, name):
        return self.containers[name][0]

    def add(self, name, service, host):
        others = self.containers.setdefault(name, [])
        others.append(container := Container(self._folder, f"{name}-{len(others) + 1}", service, host))
        self._cleanup.callback(container.kill)
        return container

    def wait_for(self, condition):
        def unless_one_has_failed():
            for container in self._all():
                assert not (container.process and container.process.poll()), container.log.read_text()
            return condition()

        return wait_for(unless_one_has_failed)

    def call(self, name, path, *flags):
        """With curl, from the machine to the port that the service publishes. The status is 0 if nothing answers."""
        [port], address = self[name].service["ports"], self[name].host.addresses["default"]
        curl = ["curl", "--silent", "--noproxy", "*", "--max-time", "120", "--write-out", "\n%{http_code}", *flags]
        url = f"http://{address}:{port['target']}{path}"
        reply = subprocess.run([*self.machine.enter, *curl, url], capture_output=True, text=True).stdout
        body, _, status = reply.rpartition("\n")
        return int(status), json.loads(body) if body.startswith("{") else body

    def wait_until_ready(self):
        self.wait_for(lambda: self.call("tensord", "/readyz")[0] == 200)

    def workers(self, key):
        """The names of those that the API has now."""
        return {worker["name"] for worker in self.call("tensord", "/v1/devices", *key)[1]["workers"]}

    def scan(self, key, device):
        """Checks a cummin through the API, and gives the workers in its trace."""
        body = '{"x": [5, 3, 4, 3, 6, 7, 1, 2, 1, 8, 9, 0], "dim": 0}'
        status, reply = self.call("tensord", f"/v1/ops/cummin?device={device}&mode=trace", "--data", body, *key)
        assert status == 200, reply
        assert reply["outputs"]["indices"]["data"] == [0, 1, 1, 3, 3, 3, 6, 6, 8, 8, 8, 11]
        return {entry.get("worker") for entry in reply["reports"]["trace"]}

    def first_key(self):
        """As curl's flags."""
        name, command = config_files.first_key_command()
        done = self[name].exec(*command)
        assert done.returncode == 0, done.stderr
        return "--header", f"Authorization: Bearer {done.stdout.strip()}"

    def _all(self):
        return [container for containers in self.containers.values() for container in containers]

    def _name_hosts(self):
        for container in self._all():
            with container.hosts_file.open("a") as file:
                for name, others in self.containers.items():
                    for other in others:
                        for network in other.service.get("networks", {}).keys() & container.service.get("networks", {}):
                            print(other.host.addresses[network], name, other.name, file=file)

    def _up(self, services):
        needs = {name: service.get("depends_on", {}) for name, service in services.items()}
        for name in TopologicalSorter(needs).static_order():
            for other in needs.get(name, {}).keys() & services:
                assert needs[name][other]["condition"] == "service_completed_successfully"
                assert self[other].process.wait(120) == 0, self[other].log.read_text()
            for container in self.containers.get(name, ()):
                container.start()
