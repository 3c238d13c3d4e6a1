"""The JSON key file of a Google service account."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from gatekeeper.credentials.sources.files import SecretUnavailable

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

_WANTED = "give the JSON file of a service account's key, as it was downloaded"
_OTHER_FILES = {
    "authorized_user": "a person's login, whose parts go under `grant: refresh_token`",
    "external_account": "the settings for workload identity federation",
    "impersonated_service_account": "the settings for impersonating an account",
}


class ServiceAccount(NamedTuple):
    """What is used of a key file. Its `token_uri` is not: the configuration says where a secret goes."""

    email: str
    key_id: str | None
    pem: bytes
    key: "RSAPrivateKey"

    def assertion(self, audience: str, scopes: tuple[str, ...], subject: str | None) -> str:
        """The JWT that is traded for an access token, as in RFC 7523."""
        import jwt  # slow to import, and few configurations need it

        issued = int(time.time()) - 60  # this host's clock may be ahead
        claims = {"iss": self.email, "aud": audience, "scope": " ".join(scopes), "iat": issued, "exp": issued + 3600}
        headers = {"kid": self.key_id} if self.key_id else None
        return jwt.encode(claims | ({"sub": subject} if subject else {}), self.key, "RS256", headers)


def read_key_file(data: bytes) -> ServiceAccount:
    """Raises SecretUnavailable."""
    fields = _fields(data)
    if (kind := fields.get("type")) != "service_account":
        other = "an OAuth client's secret" if fields.keys() & {"web", "installed"} else _OTHER_FILES.get(str(kind))
        found = f"holds {other}" if other else 'has no "type": "service_account"'
        raise SecretUnavailable(f"{found}; {_WANTED}")
    for name in ("client_email", "private_key"):
        if not (isinstance(fields.get(name), str) and fields[name].strip()):
            raise SecretUnavailable(f"has no `{name}`; {_WANTED}")
    pem, key_id = fields["private_key"].encode().strip(), fields.get("private_key_id")
    return ServiceAccount(fields["client_email"], key_id if isinstance(key_id, str) else None, pem, _rsa_key(pem))


def _fields(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except UnicodeDecodeError:
        cause = "is not UTF-8"
    except RecursionError:
        cause = "is nested too deep"
    except msgspec.DecodeError as error:  # its text gives a place, and quotes nothing
        if data.startswith(b"-----BEGIN"):
            cause = "holds only a private key"
        elif b"{" in data and not data.startswith((b"{", b"[")):
            cause = "has a comment, a quote or other text before its JSON"
        elif data.startswith((b"/", b"~/", b"./")):
            cause = "holds a path, which belongs after `file:`"
        elif data.startswith((b"eyJ", b"ewo")):
            cause = "holds JSON in base64"
        else:
            cause = f"is not one valid JSON object ({error})"
    raise SecretUnavailable(f"{cause}; {_WANTED}")


def _rsa_key(pem: bytes) -> "RSAPrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm  # slow to import
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        key = load_pem_private_key(pem, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise SecretUnavailable(f"has a `private_key` that is not an unencrypted RSA key in PEM form; {_WANTED}")
    return key
