"""Who may send what on the control socket."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.daemon.control.server import COMMANDS, Access, Session
from gatekeeper.ipc.messages import commands, launch, running
from gatekeeper.ipc.messages.launch import Caller
from gatekeeper.ipc.wire import Message

MODULES = {module.__name__ for module in (commands, launch, running)}
# The replies and notices, and RedactFor, which only the supervisor sends.
NOT_TAKEN = {
    *("Attached", "Channels", "Decided", "Denial", "Listing", "Provisions", "Records", "Redacted", "RedactFor"),
    *("Reloaded", "Status", "Totals", "Connection", "NewCaller"),
    *("End", "Exited", "OpenTerminal", "RunProcess", "Start", "Terminal"),  # between a caller and a run
}
FOR_THE_OWNER = {"Decide", "GetChannels", "Reload", "ReloadKeys", "ReportPods", "TestChannel"}


def may_send(kind, user, groups=("agents",)):
    config = SimpleNamespace(launchers=[SimpleNamespace(group="agents")])
    control = SimpleNamespace(supervisor=None, policy=SimpleNamespace(config=config))
    server = SimpleNamespace(control=control, history=SimpleNamespace(user_of={"box-1": "ada"}.get))
    message = kind(*("box-1" for _ in structs.fields(kind)))
    try:
        Session(server, Caller(user, is_owner=user == "root"), set(groups)).authorise(message)
    except GatekeeperError:
        return False
    return True


def test_every_message_of_a_command_or_a_launcher_declares_who_may_send_it():
    defined = {kind.__name__ for kind in Message.__subclasses__() if kind.__module__ in MODULES}
    assert defined - NOT_TAKEN == {kind.__name__ for kind in COMMANDS}
    assert all(isinstance(access, Access) for access, _ in COMMANDS.values())


@pytest.mark.parametrize("kind", COMMANDS, ids=lambda kind: kind.__name__)
def test_a_launcher_reaches_only_their_own_sandbox_and_nothing_of_the_owners(kind):
    for_launchers, names_sandbox = kind.__name__ not in FOR_THE_OWNER, "sandbox" in kind.__struct_fields__
    assert may_send(kind, "root")
    assert may_send(kind, "ada") == for_launchers
    assert may_send(kind, "bob") == (for_launchers and not names_sandbox)
    assert not may_send(kind, "ada", groups=())
