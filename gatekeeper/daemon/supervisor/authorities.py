"""The certificate authorities. A sandbox keeps the one that it was given to trust, for as long as it runs."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.credentials.sources import files
from gatekeeper.linux.files import Descriptor, create_once, replace_whole, sealed_file
from gatekeeper.pki import trust
from gatekeeper.policy.schema import Config


class Authority(NamedTuple):
    """A CA as the supervisor holds it: its certificates, and its key in a sealed file for the broker."""

    id: str
    certificates: str
    key: Descriptor

    @staticmethod
    def of(pem: bytes, where: object) -> "Authority":
        certificates = "".join(trust.certificates_of(pem.decode("latin-1")))
        if not certificates:
            raise GatekeeperError(f"{where} holds no certificate. Restore it, or delete it to get a new CA.")
        return Authority(hashlib.sha256(certificates.encode()).hexdigest()[:16], certificates, sealed_file(pem))


def load_authorities(config: Config, state: StateDir) -> list[Authority]:
    """Reads every CA, and makes one if there is none. The one for new sandboxes comes first. Raises OSError."""
    if not config.daemon.ca and not state.ca_key.exists():
        create_once(state.ca_key, _new(), 0o600)
    found = [Authority.of(files.read_from(files.open_source(source)), source) for source in config.daemon.ca]
    own = [state.ca_key] if state.ca_key.exists() else []
    return found + [Authority.of(path.read_bytes(), path) for path in (*own, *state.retired_authorities())]


def publish(state: StateDir, authority: Authority, bundle: str | None) -> None:
    """Writes the CA's certificate and the trust bundle, for sandboxes that others make.

    A private daemon gives no bundle, and leaves the files of a `serve` alone.
    """
    for path, text in ((state.ca_certificate, authority.certificates), (state.trust_bundle, bundle)):
        if text is not None and not (path.exists() and (bundle is None or path.read_text("latin-1") == text)):
            replace_whole(path, text.encode(), 0o644)
            path.chmod(0o644)


def forget_unused(state: StateDir, used: Collection[str]) -> None:
    for path in state.retired_authorities():
        if path.stem.removeprefix("ca-") not in used:
            path.unlink(missing_ok=True)


def rotate(state: StateDir) -> None:
    """Retires the daemon's own CA, and makes a new one. Raises OSError."""
    pem = state.ca_key.read_bytes()
    create_once(state.retired_authority(Authority.of(pem, state.ca_key).id), pem, 0o600)
    replace_whole(state.ca_key, _new(), 0o600)
    state.ca_certificate.unlink(missing_ok=True)


def _new() -> bytes:
    from gatekeeper.pki.certificates import new_authority  # slow to import, and seldom needed

    return new_authority()
