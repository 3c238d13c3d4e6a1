"""A person's side of approvals: seeing them and deciding."""

import math
import time
from collections.abc import Callable, Sequence

from msgspec import json
from msgspec.structs import replace

from gatekeeper.approvals.replays import EarlierGrants
from gatekeeper.approvals.requests import SandboxApprovals
from gatekeeper.approvals.store.approvals import Altered, ApprovalStore, readable
from gatekeeper.audit.recorder import Attempt, Recorder
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import counted, span
from gatekeeper.ipc.messages import chat
from gatekeeper.ipc.messages.commands import Decided, Listing
from gatekeeper.linux.files import sealed_file
from gatekeeper.policy import schema
from gatekeeper.policy.approval import TRANSITIONS, Approval, Decision, Step
from gatekeeper.policy.hub import UNKNOWN_CHANNELS
from gatekeeper.policy.model import refusal
from gatekeeper.policy.people import Decider, NotAnApprover, People, Via
from gatekeeper.policy.rules.rule import in_scope
from gatekeeper.policy.sandbox_policy import SandboxPolicy


class ApprovalService:
    """One daemon's approvals. It answers the commands and the chat process, and has a part for each sandbox.

    `owner` is the daemon's user. `changed` is called with a sandbox whose approvals have changed.
    """

    def __init__(self, store: ApprovalStore, owner: str, writer: RecordWriter, changed: Callable[[str], None]) -> None:
        self.store = store
        self.changed = changed
        self.sandboxes: dict[str, SandboxApprovals] = {}
        self._owner = owner
        self._writer = writer
        self._earlier = EarlierGrants(writer)

    def configure(self, config: schema.Config, of_hub: Sequence[schema.Channel] | None = None) -> None:
        """`of_hub` are the hub's channels, once they are known."""
        self.settings = config.approvals
        self.channels = {channel.title: channel for channel in (*config.notify, *(of_hub or ()))}
        self._people = self.store.people = People(config, self._owner)
        self.store.max_announced = config.approvals.max_announced
        unknown = [UNKNOWN_CHANNELS] if config.hub and of_hub is None else []
        self.store.outbox.configure([*self.channels.values(), *unknown], has_hub=config.hub is not None)

    def add_sandbox(self, policy: SandboxPolicy, recorder: Recorder) -> SandboxApprovals:
        sandbox = SandboxApprovals(policy, recorder, self.store, self._writer, self._earlier)
        self.sandboxes[policy.sandbox.id] = sandbox
        sandbox.cancel_if_cut()  # the last control process may not have got as far
        return sandbox

    # Seeing.

    async def get_for_page(self, message: chat.GetApprovals) -> Listing:
        """The approval, if this person may see it, paired with the reason if they may not approve it."""
        async with self.store.transaction():
            found = self._visible(message.person, [await self.store.get(message.approval)])
        return Listing.of([(approval, self._why_not_approve(message.person, approval)) for approval in found])

    async def get_body(self, message: chat.GetBody) -> chat.StoredBody:
        async with self.store.transaction():
            for approval in self._visible(message.person, [await self.store.get(message.approval)]):
                body = readable(approval.read_subject(), await self.store.body(approval))
                return chat.StoredBody(None if body is None else sealed_file(body))
        raise GatekeeperError(f"there is no approval {message.approval} on this host that you may see")

    async def get_posted(self, message: chat.GetPosted) -> chat.Posted:
        """An approval and its body, for a channel that may decide it."""
        async with self.store.transaction():
            for approval in self._intact([await self.store.get(message.approval)]):
                if self._serves(message.channel, approval):
                    return chat.Posted.of(approval, await self.store.body_to_post(approval))
        raise GatekeeperError(f"there is no approval {message.approval} on this host for channel '{message.channel}'")

    async def check_owner(self, message: chat.GetOwner) -> None:
        async with self.store.transaction():
            approval = await self.store.get(message.approval)
        if approval is None or approval.daemon != self.store.daemon:
            raise GatekeeperError(f"approval {message.approval} is not this daemon's")

    async def find(self, wanted: chat.FindApprovals) -> chat.FoundApprovals:
        async with self.store.transaction():
            found, total, pending = await self.store.search(wanted)
        return chat.FoundApprovals(sealed_file(json.encode(self._visible(wanted.person, found))), total, pending)

    async def of_user(self, user: str | None) -> list[Approval]:
        """The latest approvals of one launcher, or of everyone; oldest first, and without their seals."""
        async with self.store.transaction():
            return [replace(row, seal="") for row in reversed(self._intact(await self.store.latest(user)))]

    def _intact(self, rows: Sequence[Approval | None]) -> list[Approval]:
        """Copies of the rows that are intact, each in the state that it is in now."""
        return [replace(row, state=row.state_at(time.time())) for row in rows if row and self.store.is_intact(row)]

    def _visible(self, person: str, rows: Sequence[Approval | None]) -> list[Approval]:
        return [
            row for row in self._intact(rows) if self._people.may_see(person, row.rule, row.read_subject().approvers)
        ]

    def _why_not_approve(self, person: str, approval: Approval) -> str | None:
        sandbox = self.sandboxes.get(approval.sandbox)
        identity = approval.read_identity() if sandbox is None else sandbox.policy.sandbox
        try:
            self._people.check(Decider("page", person), approval.rule, identity, approving=True)
        except NotAnApprover as error:
            return str(error)
        return None

    def _serves(self, channel: str, approval: Approval) -> bool:
        spec = self.channels.get(channel)
        return spec is not None and spec.takes_approvals and in_scope(spec, approval.read_identity())

    # Deciding.

    async def click(self, message: chat.Click) -> None:
        via: Via = "page" if message.channel is None else "chat"
        decider = Decider(via, message.who, person=message.person, aliases=message.aliases)
        await self.decide(message.decision, decider, message.channel, message.unseen)

    async def decide(
        self, decision: Decision, decider: Decider, channel: str | None = None, unseen: str | None = None
    ) -> Decided:
        """Checks, applies and records a decision. Raises GatekeeperError, with the reason, if nothing was decided.

        `unseen` says why the chat message that it came from is not enough to approve from.
        """
        await self._writer.until_free()
        async with self.store.transaction(durable=True):
            if (approval := await self.store.get(decision.approval)) is None:
                raise GatekeeperError(f"there is no approval {decision.approval} on this host")
            sandbox, affected = self.sandboxes.get(approval.sandbox), []
            # The checks may void or cancel the approval, so their refusal is raised only after the commit.
            problem: GatekeeperError | None = None
            try:
                sandbox = await self._check(approval, sandbox, decision, decider, channel)
                if decision.approve and unseen is not None:
                    raise GatekeeperError(unseen)
            except Altered as altered:
                problem = altered
                await self.store.void(approval)
            except GatekeeperError as error:
                problem = error
            else:
                affected = await self._apply(approval, decision, decider)
                for row in affected:  # inside the transaction: a decision that cannot be recorded is not taken
                    self._record(sandbox, row, decider, channel, row.state, row.read_history()[-1].note)
        if sandbox is not None:
            self.changed(approval.sandbox)
            if isinstance(problem, Altered):
                attempt = Attempt("http", str(approval.host), None)
                sandbox.recorder.refused(attempt, refusal(str(problem), None, "critical"))
            sandbox.ended.update(row.id for row in affected if row.state == "denied")
        if problem is not None:
            raise problem
        grant = self.store.grant_of(approval) if decision.approve else None
        return Decided(grant, approval.expires, len(affected) - 1)

    async def _check(
        self,
        approval: Approval,
        sandbox: SandboxApprovals | None,
        decision: Decision,
        decider: Decider,
        channel: str | None,
    ) -> SandboxApprovals:
        """Checks that the decision may be taken, and gives the sandbox. Raises GatekeeperError."""
        if not self.store.is_intact(approval):
            raise Altered(approval)
        if sandbox is not None:
            await self.store.cancel_outdated([approval], sandbox.policy)
        _check_state(replace(approval, state=approval.state_at(time.time())), decision, decider)
        if sandbox is None:
            raise GatekeeperError(f"the sandbox of approval {approval.id} has ended, or has another daemon")
        try:
            if channel is not None and not self._serves(channel, approval):
                raise NotAnApprover(f"channel '{channel}' is not for the sandbox of approval {approval.id}")
            self._people.check(decider, approval.rule, sandbox.policy.sandbox, approving=decision.approve)
        except NotAnApprover as error:
            self._record(sandbox, approval, decider, channel, "refused", str(error))
            raise
        subject = approval.read_subject()
        if decision.allow_for is not None:
            [rule] = sandbox.policy.for_host(subject.host, subject.port).named([approval.rule])
            _check_span(approval, decision, rule.spec.allow_for)
        if decision.action == "allow_host" and decision.others is not None and approval.others > decision.others:
            if channel is not None:  # so that its button gives the new count
                await self.store.outbox.follow_up(approval, self.channels[channel].identity)
            others = counted(approval.others, "other pending request")
            raise GatekeeperError(f"allowing the host would now also let through {others}; look again")
        if decision.action == "approve":
            if subject.is_partial:
                raise GatekeeperError(
                    f"only the start of the body of approval {approval.id} was stored, so it cannot be approved; "
                    "the sandbox's next try asks again with all of it"
                )
            await self.store.body(approval)  # raises Altered
        return sandbox

    async def _apply(self, approval: Approval, decision: Decision, decider: Decider) -> list[Approval]:
        """Changes the approval, and its siblings if the decision is about the whole host. Gives all that it changed."""
        now, action, affected = time.time(), decision.action, [approval]
        if action == "allow_host" or approval.standing:
            affected += filter(self.store.is_intact, await self.store.siblings(approval))
        lifetime = decision.allow_for or (self.settings.grant_ttl if decision.approve else self.settings.request_ttl)
        name, expires, standing = self._people.name_of(decider), math.ceil(now + lifetime), int(action == "allow_host")
        for row in affected:
            step = Step(action, now, name, decider.via, None if row is approval else f"with {approval.id}")
            await self.store.transition(
                row, step, approver=name, reason=decision.reason, expires=expires, standing=standing
            )
        await self._prolong_denials(approval.sandbox, approval.host)
        await self.store.announce(approval.sandbox)
        return affected

    async def _prolong_denials(self, sandbox: str, host: str) -> None:
        """Makes a denial last as long as its host is allowed, or else the request would pass when it ran out."""
        until = max((row.expires for row in self._intact(await self.store.allowances(sandbox, host))), default=0)
        for row in await self.store.denials(sandbox, host):
            if self.store.is_intact(row) and row.expires < until:
                await self.store.prolong(row, until)

    def _record(
        self,
        sandbox: SandboxApprovals,
        row: Approval,
        decider: Decider,
        channel: str | None,
        state: str,
        note: str | None,
    ) -> None:
        optional = {"channel": channel, "note": note or row.reason, "standing": bool(row.standing)}
        sandbox.recorder.event(
            "approval",
            approval=row.id,
            state=state,
            approver=self._people.name_of(decider),
            via=decider.via,
            rule=row.rule,
            **{name: value for name, value in optional.items() if value},
        )


def _check_state(approval: Approval, decision: Decision, decider: Decider) -> None:
    """Checks that the decision applies in the approval's state. The error says who was first."""
    action = decision.action
    if action == "withdraw" and decider.via == "chat":  # there it could be a late or replayed click
        raise GatekeeperError("an approval can be withdrawn only on the page or at the terminal")
    if (approval.state, action) in TRANSITIONS and decision.made_for in (None, approval.state):
        return
    can_withdraw = decider.via == "command" and action == "deny" and approval.state == "approved"
    advice = f". To take that back: gatekeeper approvals withdraw {approval.id}" if can_withdraw else ""
    raise GatekeeperError(approval.outcome() + advice)


def _check_span(approval: Approval, decision: Decision, longest: float | None) -> None:
    if longest is None or not decision.approve:
        raise GatekeeperError(f"rule '{approval.rule}' has no `allow_for`, so only this request can be approved")
    if (decision.allow_for or 0) > longest:
        raise GatekeeperError(f"rule '{approval.rule}' lets a host be allowed for at most {span(longest)}")
