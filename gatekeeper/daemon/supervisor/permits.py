"""Permits, with which a container that has used its ticket starts again.

The hook keeps the permit with the container, so the daemon stores nothing for one unless it is cut off. A permit is
signed, and names the ticket and the container, so it is of no use to any other.
"""

import hashlib
import hmac
import re
import secrets
from typing import Literal

import msgspec
from msgspec.structs import replace

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.launch import Caller, Claims, Container
from gatekeeper.linux.files import create_once
from gatekeeper.policy import launchers
from gatekeeper.policy.schema import Config

_CUTS = 1024  # that are remembered for each user; with one more, none of that user's containers starts again
_ALL = "all"


class _Permit(msgspec.Struct, frozen=True):
    """Whose a container is."""

    format: Literal[1]
    holder: str
    caller: Caller
    claims: Claims


def holder_of(ticket: str, container: Container, uid: int) -> str:
    """A name for one user's container, which is the same at each of its starts."""
    return f"{uid}/{hashlib.sha256(f'{ticket} {container.name}'.encode()).hexdigest()}"


class Permits:
    """Signs and checks permits."""

    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._cuts = state.cut_containers / "1"  # the version of its layout
        self._unsaved_cuts: set[str] = set()

    def issue(self, holder: str, caller: Caller, claims: Claims) -> str:
        text = msgspec.json.encode(_Permit(1, holder, caller, claims)).decode()
        return f"{self._signature(text)} {text}"

    def redeem(self, ticket: str, container: Container, caller: Caller, config: Config) -> tuple[Caller, Claims]:
        """The container's user and claims, if `launchers` still allow them. `caller` is whoever runs the hook."""
        signature, _, text = (container.permit or "").partition(" ")
        if not hmac.compare_digest(signature.encode(), self._signature(text).encode()):
            raise GatekeeperError("the container's permit is not this daemon's; create a new container")
        try:
            permit = msgspec.json.decode(text, type=_Permit)
        except ValueError as error:
            raise GatekeeperError(f"the container's permit is a newer gatekeeper's: {error}") from None
        owner, claims = permit.caller, permit.claims
        if permit.holder != holder_of(ticket, container, owner.uid) or not (caller.is_owner or caller.uid == owner.uid):
            raise GatekeeperError("the permit is another container's or another user's; create a new container")
        mark = self._cuts / permit.holder
        if permit.holder in self._unsaved_cuts or mark.exists() or mark.with_name(_ALL).exists():
            raise GatekeeperError("the container was cut off, so it cannot start again; create a new one")
        if owner.is_owner:
            return owner, claims
        groups = caller.groups if caller.uid == owner.uid else owner.groups
        entries = launchers.entries_for(config.launchers, owner.user, groups)
        entry = launchers.entry_allowing(entries, owner.user, claims.principal, claims.labels, claims.marks)
        labels = claims.labels | entry.fixed_labels
        return replace(owner, max_sandboxes=entry.max_sandboxes), replace(claims, labels=labels)

    def note_cut(self, holder: str, *, is_cut: bool) -> GatekeeperError | None:
        """Keep a container from shedding a cut by starting again. Gives the error if that could not be saved."""
        mark = self._cuts / holder
        self._unsaved_cuts.discard(holder)
        try:
            if is_cut:
                mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                create_once(mark if len(list(mark.parent.iterdir())) < _CUTS else mark.with_name(_ALL), b"", 0o600)
            else:
                mark.unlink(missing_ok=True)
        except OSError as error:
            self._unsaved_cuts |= {holder} if is_cut else set()
            return self._state.unusable(error)
        return None

    def _signature(self, text: str) -> str:
        try:
            create_once(self._state.permit_key, f"1:{secrets.token_hex(32)}\n".encode(), 0o600)
            key = self._state.permit_key.read_bytes().strip()
        except OSError as error:
            raise self._state.unusable(error) from None
        if not re.fullmatch(rb"1:[0-9a-f]{64}", key):
            raise GatekeeperError(f"{self._state.permit_key} is damaged, or is a newer gatekeeper's")
        return hmac.new(key, text.encode(), "sha256").hexdigest()
