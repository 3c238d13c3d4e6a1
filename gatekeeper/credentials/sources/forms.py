"""Secrets that must have a certain form. Each function raises SecretUnavailable."""

import base64
import binascii
import re
import ssl
import tempfile
import time

from gatekeeper.credentials.sources.files import SecretUnavailable, one_line
from gatekeeper.policy import values

_SHORTEST = 16
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+-----END [A-Z ]*PRIVATE KEY-----")


def webhook_url(secret: bytes) -> str:
    try:
        return values.service_url(secret.decode())
    except ValueError:
        raise SecretUnavailable("does not hold an https URL, or an http URL on loopback") from None


def webhook_key(secret: bytes) -> bytes:
    """A signing key, as the Standard Webhooks libraries read it."""
    try:
        key = base64.b64decode(secret.removeprefix(b"whsec_").rstrip(b"=") + b"==")
    except binascii.Error:
        key = b""
    if len(key) < _SHORTEST:
        raise SecretUnavailable("does not hold a webhook secret; make one with: echo whsec_$(openssl rand -base64 32)")
    return key


def password(secret: bytes) -> bytes:
    if len(one_line(secret)) < _SHORTEST:
        raise SecretUnavailable(f"is shorter than {_SHORTEST} characters")
    return secret


def signing_key(secret: bytes) -> bytes:
    if len(key := one_line(secret)) < 2 * _SHORTEST:
        raise SecretUnavailable(f"is shorter than {2 * _SHORTEST} characters; make one with: openssl rand -hex 32")
    return key


def authority(pem: bytes) -> None:
    from gatekeeper.pki.certificates import Authority  # slow to import

    try:
        Authority(pem).check(time.time())
    except ValueError as error:
        raise SecretUnavailable(f"does not hold a usable CA: {error}") from None


def roots(pem: bytes) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise SecretUnavailable("has no certificate of the server's CA, in PEM form") from None


def private_keys(pem: bytes) -> list[bytes]:
    return _PRIVATE_KEY.findall(pem)


def server_context(pem: bytes) -> ssl.SSLContext:
    return with_certificate(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), pem)


def with_certificate(context: ssl.SSLContext, pem: bytes) -> ssl.SSLContext:
    with tempfile.NamedTemporaryFile() as file:
        file.write(pem + b"\n")
        file.flush()
        try:
            context.load_cert_chain(file.name, password=b"")
        except ssl.SSLError as error:
            if error.reason == "KEY_VALUES_MISMATCH":
                raise SecretUnavailable("holds a key that is not its certificate's") from None
            raise SecretUnavailable("does not hold a certificate chain and its unencrypted key, in PEM form") from None
    return context
