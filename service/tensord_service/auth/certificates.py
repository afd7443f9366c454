"""Create a cluster's certificates for mutual TLS.

Every node has the same identity, since whoever holds one can run code on all the others anyway. The certificate
authority's key is thrown away, so there is no second secret to guard.
"""

import contextlib
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tensord.spec.durability import sync_directory, sync_file
from tensord.spec.errors import InvalidArgumentError, StorageError

CA, CERT, KEY = "ca.pem", "cert.pem", "key.pem"
_MODES = {KEY: 0o600, CERT: 0o644, CA: 0o644}
_YEARS = 20


def create(folder: Path) -> bool:
    """Create the certificates unless the folder has them all, and return whether it did. No file is ever replaced."""
    try:
        missing = [name for name in _MODES if not (folder / name).exists()]
        if not missing:
            return False
        if present := [name for name in _MODES if name not in missing]:
            raise InvalidArgumentError(
                f"{folder} has {' and '.join(present)} but no {' or '.join(missing)}; "
                "copy the rest from another node, or name an empty folder"
            )
        _write(folder, _issue())
    except OSError as error:
        raise StorageError(f"cannot write the certificates to {folder}: {error.strerror}") from None
    return True


def _write(folder: Path, texts: dict[str, bytes]) -> None:
    """Write all the files durably, or leave none of them."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as rollback:
        for name, mode in _MODES.items():
            with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                rollback.callback((folder / name).unlink)
                file.write(texts[name])
                sync_file(file)
        sync_directory(folder)
        rollback.pop_all()


def _issue() -> dict[str, bytes]:
    """Return the contents of a new set of files, by name."""
    # Imported here, because a service that only uses existing certificates does not need the package.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import ExtendedKeyUsageOID

    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca_name, name = (x509.Name.from_rfc4514_string(f"CN=tensord {role}") for role in ("authority", "node"))
    now, pem = datetime.now(UTC), serialization.Encoding.PEM

    def builder(subject: x509.Name, public: ec.EllipticCurvePublicKey, is_ca: bool) -> x509.CertificateBuilder:
        """Start a certificate with the extensions that OpenSSL's strict mode needs, as Python uses it from 3.13."""
        usage = x509.KeyUsage(
            digital_signature=not is_ca, key_cert_sign=is_ca, crl_sign=is_ca, content_commitment=False,
            key_encipherment=False, data_encipherment=False, key_agreement=False, encipher_only=False,
            decipher_only=False,
        )  # fmt: skip
        return (
            x509.CertificateBuilder(ca_name, subject, public, x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))  # for a node whose clock is behind
            .not_valid_after(now + timedelta(days=365 * _YEARS))
            .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False)
        )

    both_ends = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    node = builder(name, key.public_key(), is_ca=False).add_extension(both_ends, critical=False)
    return {
        CA: builder(ca_name, ca_key.public_key(), is_ca=True).sign(ca_key, hashes.SHA256()).public_bytes(pem),
        CERT: node.sign(ca_key, hashes.SHA256()).public_bytes(pem),
        KEY: key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }
