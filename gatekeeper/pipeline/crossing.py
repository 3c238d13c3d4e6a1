"""The object that the pipeline's steps pass along."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import ClassVar, Protocol

from gatekeeper.audit.recorder import Attempt
from gatekeeper.core.errors import GatekeeperError, UpstreamFailed
from gatekeeper.http.exchange import Body, Response
from gatekeeper.http.transfer import ResponseFilter
from gatekeeper.ipc.messages.traffic import Dialled
from gatekeeper.policy.content import Content
from gatekeeper.policy.host_rules import HostRules
from gatekeeper.policy.inspectors import BodyNeeded
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Verdict, refusal
from gatekeeper.policy.sandbox_policy import SandboxPolicy

ABANDONED = "the client went away, or its sandbox ended"
INTERNAL_ERROR = "gatekeeper failed internally"


class Abandoned(Exception):
    """The crossing's client went before it was judged, so it is only to be recorded."""


class ModelMeter(Protocol):
    """Counts what a crossing uses of a model."""

    def watch(self, response: Response, body: Body) -> tuple[Response, Body]: ...

    def finish(self) -> None: ...


class Crossing(Attempt, kw_only=True, eq=False, gc=True):
    """One attempt to get out of a sandbox: what its records say, and how far it has come.

    A subclass gives the parts of each step that differ between a request and a tunnel.
    """

    noun: ClassVar[str]
    retry_advice: ClassVar[str]

    policy: SandboxPolicy
    host_rules: HostRules  # as it arrived, and then as it was judged
    ruling: Verdict | None = None  # what the rules said, if they did not refuse it
    verdict: Verdict = refusal("it has not been judged")  # the ruling, until an approval turns `ask` into `allow`
    allowed_until: float | None = None  # if an approver allowed its host only for a time
    task: asyncio.Task[object] | None = None  # to cancel if the rules turn against it; none once the broker has it
    due: float = 0  # when the rate limit lets it go on
    dialling: asyncio.Task[Dialled] | None = None
    pay: Callable[[int], Awaitable[None]] | None = None  # for each piece that is relayed, if it has a budget
    filters: Sequence[ResponseFilter] = ()
    model_meter: ModelMeter | None = None
    owes_record: bool = True  # not if the broker, a reload or its own requests write that, or nothing crosses

    @property
    def content(self) -> Content | None:
        """The request as the rules saw it. A tunnel has none."""
        return None

    @property
    def login(self) -> Login | None:
        """The database and the role of a session with PostgreSQL."""
        return None

    @property
    def can_send_more(self) -> bool:
        """Whether the sandbox can still add to what it carries out."""
        return True

    @property
    def is_given_up(self) -> bool:
        return self.task is not None and self.task.cancelling() > 0

    def current_rules(self) -> HostRules:
        return self.policy.for_host(self.host_rules.host, self.host_rules.port)

    def rules_before_cut(self) -> HostRules:
        """The rules as they would be without a cut, for input that was sent before one and is read after it."""
        policy = SandboxPolicy(self.policy.compiled, self.policy.sandbox) if self.policy.is_cut else self.policy
        return policy.for_host(self.host_rules.host, self.host_rules.port)

    def identify(self) -> None:
        """Check that all that names the destination agrees. Raises Refused."""

    @property
    def input_size(self) -> int:
        """How many bytes the rules may have to go through."""
        return self.content.size if self.content else 0

    @property
    def is_quick_to_judge(self) -> bool:
        """Whether it needs no steps, which have a cost of their own."""
        return self.host_rules.is_quick and self.content is None

    def forget_parsed(self) -> None:
        """Before it waits for long."""
        if (content := self.content) is not None and content.is_inspected:
            content.forget_parsed()

    def judge(self) -> Verdict:
        """Apply `host_rules`. Raises BodyNeeded if they must first see more."""
        raise NotImplementedError

    async def read_body(self, needed: BodyNeeded) -> None:
        """Read as much of the body as a rule needs."""
        raise NotImplementedError

    def size(self, *, with_kept: bool = False) -> int:
        """The bytes that a budget is charged before anything leaves. `with_kept` adds a body that was read ahead."""
        raise NotImplementedError

    def has_left(self) -> bool:
        """Whether the client has closed its sending side, as one that gives up does."""
        raise NotImplementedError

    async def dial(self) -> None:
        """Get a connection to the server. Nothing is sent on it yet."""
        raise NotImplementedError

    async def relay(self) -> bool:
        """Move the bytes. Gives False, with the cause in `error`, if it is safe to dial and send again."""
        raise NotImplementedError

    async def answer(self, error: Exception) -> None:
        """Tell the client that it was refused, or what went wrong."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of the server's connection, if it was never used."""

    def release(self) -> None:
        """Give back the memory that it holds."""


def is_expected(error: BaseException) -> bool:
    """Whether an error's text is meant for people. Any other is a bug, and its text could quote a secret."""
    return isinstance(error, UpstreamFailed | GatekeeperError)
