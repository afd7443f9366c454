"""A service that listens with TLS."""

import subprocess

import numpy as np
import pytest

import tensord as td
from tests.support.services import TENSORD, running_service


@pytest.mark.full
def test_tls_carries_large_calls_both_ways(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    with running_service(tmp_path, "--tls-cert", cert, "--tls-key", key) as served:
        assert served.url.startswith("https://")
        with td.connect(served.url) as service, pytest.raises(td.ConnectionFailedError, match="CERTIFICATE"):
            service.call("abs", x=[1])
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        with td.connect(served.url) as service:
            for size in (3, 20_000, 3_000_000, 5):
                x = np.random.default_rng(size).random(size)
                np.testing.assert_array_equal(service.call("cummin", x=x, dim=0).values, np.minimum.accumulate(x))
    flags = "--port", "0", "--data-dir", tmp_path / "data", "--tls-cert", key
    done = subprocess.run([*TENSORD, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert (done.returncode, "cannot use the TLS certificate" in done.stderr) == (1, True)
