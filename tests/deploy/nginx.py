"""A real nginx on loopback, in front of a test's own service."""

import socket
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.deploy.tools import tool
from tests.support.services import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def default_server(url, port, directives=""):
    """The configuration that most guides give. The slash after the address makes nginx normalise the path."""
    return f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}/; {directives} }} }}"


@contextmanager
def running_nginx(folder, port, http_block):
    """`statuses()` gives the status of each request so far."""
    temporary = [f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")]
    log, configuration = folder / "access.log", folder / "nginx.conf"
    configuration.write_text(f"""
        daemon off; master_process off; pid {folder}/pid; error_log {folder}/error.log; events {{}}
        http {{ log_format status $status; access_log {log} status; {" ".join(temporary)}
            {http_block}
        }}""")

    def is_listening():
        assert process.poll() is None, "nginx did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([tool("nginx"), "-p", folder, "-c", configuration]) as process:
        try:
            wait_for(is_listening)
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", statuses=lambda: [*map(int, log.read_text().split())])
        finally:
            process.kill()


def default_nginx(folder, url, directives=""):
    port = free_port()
    return running_nginx(folder, port, default_server(url, port, directives))
