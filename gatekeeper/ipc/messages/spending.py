"""About what calls to models cost: from the proxy and the broker to control."""

from gatekeeper.ipc.messages.fields import Host, Id, Port
from gatekeeper.ipc.wire import Message
from gatekeeper.policy.model import Verdict
from gatekeeper.policy.spending.estimates import CallEnding, CallSize


class AboutCall(Message, frozen=True):
    """What both messages about a call to a model say."""

    sandbox: Id
    host: Host
    port: Port
    rules: tuple[str, ...]  # those with a budget
    call: Id
    size: CallSize


class Reserve(AboutCall, frozen=True):
    """Set aside the most that a call could cost, in all of its budgets or in none. A trial sets nothing aside."""

    trial: bool = False


class Reserved(Message, frozen=True):
    """The call may leave, unless it is `crowded`."""

    crowded: Verdict | None = None  # open calls hold what it needs; this is its refusal if it cannot wait
    waived: Verdict | None = None  # the refusal that an observed budget would have made
    weight: int = 0  # what was set aside, to compare it with another call


class Settle(AboutCall, frozen=True):
    """Charge and record what a call used, in place of any reservation."""

    ending: CallEnding
    is_reserved: bool = False
    crossing: Id | None = None  # the id of its record
