"""What a host and the hub say to each other: the messages between control and chat, and a greeting.

A host offers the versions that it speaks as WebSocket subprotocols, and the hub takes the newest that both have. Add a
version when a message changes in a way that the last release would refuse or misread, and keep the one before it for a
release. A new message needs none: a peer that lacks it says so, and the link stays.
"""

import re

import msgspec
from msgspec.structs import replace

from gatekeeper import __version__
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages import chat
from gatekeeper.ipc.messages.commands import Listing
from gatekeeper.ipc.messages.fields import Id
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.policy.approval import Approval
from gatekeeper.policy.hub import HubChannel

VERSIONS = (1,)
PATH = "/connect"
RELEASE_HEADER = "Gatekeeper-Release"
DAEMON_HEADER = "Gatekeeper-Daemon"
PROBLEM_HEADER = "Gatekeeper-Problem"  # why the hub refuses a host
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_PLAIN = re.compile(r"[A-Za-z0-9_.:/*-]{0,253}")

# What the hub may ask of a host's control process, and the reply to each.
RELAYED: dict[type[Message], type[Message]] = {
    chat.Click: Done,
    chat.GetOwner: Done,
    chat.GetPosted: chat.Posted,
    chat.GetApprovals: Listing,
    chat.FindApprovals: chat.FoundApprovals,
    chat.GetBody: chat.StoredBody,
    chat.GetOverview: chat.Overview,
    chat.FindSandboxes: chat.FoundSandboxes,
    chat.CutOff: Done,
}


class MalformedApproval(CallFailed):
    """A host sent what no daemon would have stored."""

    def __init__(self, node: str) -> None:
        super().__init__(f"host {node} sent a malformed approval")


class Welcome(Message, frozen=True, forbid_unknown_fields=False):
    """The hub's first message. `replica` is new at each start."""

    replica: Id
    release: Id
    channels: list[HubChannel]


def subprotocol(version: int) -> str:
    return f"gatekeeper-hub.{version}"


def agreed_version(offered: str, release: str) -> int:
    """The version for a host that offers these subprotocols. Raises GatekeeperError with the side to upgrade."""
    theirs = [int(number) for number in re.findall(r"gatekeeper-hub\.([0-9]{1,6})", offered)[:8]]
    if common := set(theirs).intersection(VERSIONS):
        return max(common)
    if not theirs:
        raise GatekeeperError(f"this address is for gatekeeper's hosts, which offer {subprotocol(max(VERSIONS))}")
    raise GatekeeperError(
        f"the host (gatekeeper {release}) speaks protocol {max(theirs)}, and the hub (gatekeeper {__version__}) "
        f"speaks protocol {max(VERSIONS)}; upgrade the {'hub' if max(theirs) > max(VERSIONS) else 'host'}"
    )


def stamped(approval: Approval, node: str) -> Approval:
    """A host's approval, under the name that the host has proved. Raises MalformedApproval."""
    try:
        subject = replace(approval.read_subject(), node=node)
    except UNDECODABLE:
        raise MalformedApproval(node) from None
    # Messages show these as they are, so with any other character they could pass for another host's.
    plain = approval.sandbox, approval.credential or "", subject.host if subject.host_listed else ""
    if not re.fullmatch(r"[0-9a-f]{1,64}", approval.id) or not all(map(_PLAIN.fullmatch, plain)):
        raise MalformedApproval(node)
    return replace(approval, subject=msgspec.json.encode(subject).decode())


def read_stamped(posted: chat.Posted, node: str) -> tuple[Approval, bytes | None]:
    try:
        approval, body = posted.read()
    except UNDECODABLE:
        raise MalformedApproval(node) from None
    return stamped(approval, node), body


def for_chat(posted: chat.Posted) -> chat.Posted:
    """Leaves out a body that no message could show. Its preview is shown, and it cannot be approved from chat."""
    return replace(posted, body=None) if posted.body and posted.body.size() > limits.HUB_POSTED_BYTES else posted
