"""The command that makes a cluster's certificates."""

import subprocess
import sys

import pytest

from tensord.spec.errors import InvalidArgumentError, StorageError
from tensord_service.auth import certificates
from tests.support.services import TENSORD


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def verifies(ca, cert, purpose):
    flags = ["-x509_strict", "-purpose", purpose, "-CAfile", ca / "ca.pem", cert / "cert.pem"]
    return subprocess.run(["openssl", "verify", *flags], capture_output=True).returncode == 0


def test_the_command_makes_a_set_once_with_one_private_key(tmp_path):
    folder = tmp_path / "new/tls"
    subprocess.run([*TENSORD, "certs", folder], check=True)
    made = contents(folder)
    assert {name: b"PRIVATE" in text for name, text in made.items()} == {
        "ca.pem": False,
        "cert.pem": False,
        "key.pem": True,
    }
    assert (folder / "key.pem").stat().st_mode & 0o777 == 0o600
    assert not certificates.create(folder)
    assert contents(folder) == made


@pytest.mark.parametrize("purpose", ["sslclient", "sslserver"])
def test_openssl_in_strict_mode_accepts_a_certificate_under_its_own_authority_alone(tmp_path, purpose):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    certificates.create(ours)
    certificates.create(theirs)
    assert (verifies(ours, ours, purpose), verifies(theirs, ours, purpose)) == (True, False)


def test_a_partial_set_is_refused_and_left_alone(tmp_path):
    (tmp_path / "key.pem").write_text("mine")
    with pytest.raises(InvalidArgumentError, match=r"has key\.pem but no cert\.pem or ca\.pem"):
        certificates.create(tmp_path)
    assert contents(tmp_path) == {"key.pem": b"mine"}


def test_a_write_that_fails_leaves_no_partial_set(tmp_path):
    (tmp_path / "ca.pem").symlink_to("nowhere")
    with pytest.raises(StorageError, match="cannot write the certificates"):
        certificates.create(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["ca.pem"]


def test_without_the_extra_the_command_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['cryptography'] = None; from tensord._cli.commands import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "certs", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "pip install '.[cluster]'" in done.stderr
