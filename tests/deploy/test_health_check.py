"""The container's health check."""

import os
import subprocess
import sys

import pytest

from tests.deploy.tools import output
from tests.support.services import ROOT, running_service, wait_for


@pytest.mark.full
def test_the_health_check_passes_once_a_service_with_tls_is_ready_whatever_the_proxy(tmp_path):
    pem = tmp_path / "both.pem"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=elsewhere", "-keyout", "-"]
    pem.write_text(output("openssl", *request))
    settings = {"TENSORD_HOST": "127.0.0.1", "TENSORD_TLS_CERT": str(pem)}
    with running_service(tmp_path, env=settings) as served:
        env = {**os.environ, **settings, "TENSORD_PORT": served.url.rpartition(":")[2], "https_proxy": served.url}
        wait_for(lambda: subprocess.run([sys.executable, ROOT / "deploy/health_check.py"], env=env).returncode == 0)
