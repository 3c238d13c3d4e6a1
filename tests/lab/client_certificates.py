"""Client certificates, and kubeconfigs that hold them."""

import base64
import json
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gatekeeper.pki.certificates import Authority, new_authority


class Pair(NamedTuple):
    certificate: bytes
    key: bytes

    @property
    def key_line(self) -> bytes:
        """A line of the key's PEM that holds a part of the private number."""
        return self.key.splitlines()[1]


class PrivateCa:
    """A CA that nothing trusts unless it is told to."""

    def __init__(self):
        self._both = new_authority("private")
        self.authority = Authority(self._both)
        self.pem = self.authority.pem

    def client(self, user, group="agents", *, days=1) -> Pair:
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={user},O={group}"))
            .issuer_name(x509.load_pem_x509_certificate(self.pem).subject)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=3))
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False)
            .sign(serialization.load_pem_private_key(self._both, None), hashes.SHA256())
        )
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        return Pair(certificate.public_bytes(pem), key.private_bytes(pem, form, serialization.NoEncryption()))


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def inline(pair: Pair) -> dict:
    return {"client-certificate-data": encoded(pair.certificate), "client-key-data": encoded(pair.key)}


def kubeconfig(path, server, ca: bytes, user: dict, *, namespace="dev", cluster=None):
    """Write a kubeconfig whose one context is `lab`."""
    entry = {"server": server, "certificate-authority-data": encoded(ca), **(cluster or {})}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": entry}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}],
    }
    path.write_text(json.dumps(document))
    return path
