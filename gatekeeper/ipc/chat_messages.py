"""Between control and chat."""

from typing import Annotated

from msgspec import Meta

from gatekeeper.alert import Alert
from gatekeeper.ipc.command_messages import Decision
from gatekeeper.ipc.fields import Id
from gatekeeper.ipc.wire import Message
from gatekeeper.linux.files import Descriptor

# Control to chat.


class Deliver(Message, frozen=True):
    channel: str
    notice: Id
    state: str  # at the time of the notice; the approval may have moved on
    time: float
    approval: Descriptor  # an Approval, as JSON
    handle: str | None  # from the last delivery of this approval to this channel


class DeliverAlert(Message, frozen=True):
    channel: str
    notice: Id
    alert: Alert


class Delivery(Message, frozen=True):
    handle: Annotated[str, Meta(max_length=256)] | None = None
    problem: Annotated[str, Meta(max_length=1000)] | None = None
    channel_wide: bool = False  # other messages would fail too
    retry_after: Annotated[float, Meta(ge=0)] = 0


# Chat to control.


class Click(Message, frozen=True):
    """`who` is a chat id if it came through a channel, and otherwise a person signed in to the page."""

    decision: Decision
    who: Annotated[str, Meta(max_length=256)]
    channel: str | None = None


class GetApprovals(Message, frozen=True):
    person: str
    approval: Id | None = None
