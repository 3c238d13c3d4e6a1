"""A person's side of approvals: seeing them and deciding."""

import math
import time
from collections.abc import Callable

import aiosqlite
from msgspec.structs import replace

from gatekeeper.approval import Approval
from gatekeeper.config import schema
from gatekeeper.control.ledger import Ledger
from gatekeeper.control.sandbox import ControlledSandbox
from gatekeeper.control.store import Store
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.policy.model import refusal
from gatekeeper.policy.people import Decider, NotAnApprover, People
from gatekeeper.policy.rules import in_scope
from gatekeeper.records.recorder import Crossing
from gatekeeper.text import span

_LISTED = 100


class Desk:
    """`changed` is called with a sandbox whose approvals are no longer what they were."""

    def __init__(
        self,
        config: schema.Config,
        people: People,
        store: Store,
        ledger: Ledger,
        sandboxes: dict[str, ControlledSandbox],
        changed: Callable[[str], None],
    ) -> None:
        self._settings = config.approvals
        self._channels = {channel.title: channel for channel in config.notify}
        self._people = people
        self._store = store
        self._ledger = ledger
        self._sandboxes = sandboxes
        self._changed = changed

    async def visible_to(self, person: str, approval_id: str | None) -> list[Approval]:
        """One approval; or the latest, with all that are pending first."""
        async with self._store.transaction() as database:
            if approval_id is not None:
                found = await self._ledger.select(database, "id = ?", approval_id)
            else:
                rules = [rule for (rule,) in await database.execute_fetchall("SELECT DISTINCT rule FROM approvals")]
                rules = [rule for rule in rules if self._people.may_decide(Decider("page", person), rule)]
                where = f"rule IN ({', '.join('?' * len(rules))}) ORDER BY state != 'pending', created DESC LIMIT ?"
                found = await self._ledger.select(database, where, *rules, _LISTED)
        found = [row for row in found if self._people.may_decide(Decider("page", person), row.rule)]
        shown = [row for row in found if self._ledger.is_intact(row)]
        for approval in shown:
            approval.state = approval.state_at(time.time())
        return shown

    async def of_user(self, user: str | None) -> list[Approval]:
        """The latest of one launcher's, or of everyone's; oldest first, and without their seals."""
        async with self._store.transaction() as database:
            theirs = "? IS NULL OR (json_valid(subject) AND json_extract(subject, '$.user') = ?)"
            where = f"({theirs}) ORDER BY created DESC LIMIT ?"
            found = await self._ledger.select(database, where, user, user, 10 * _LISTED)
        now = time.time()
        return [
            replace(row, state=row.state_at(now), seal="") for row in reversed(found) if self._ledger.is_intact(row)
        ]

    async def decide(
        self, decision: messages.Decision, decider: Decider, channel: str | None = None
    ) -> messages.Decided:
        async with self._store.transaction(durable=True) as database:
            found = await self._ledger.select(database, "id = ?", decision.approval)
            if not found:
                raise GatekeeperError(f"there is no approval {decision.approval} on this host")
            approval = found[0]
            sandbox = self._sandboxes.get(approval.sandbox)
            if self._ledger.is_intact(approval):
                sandbox = self._authorise(approval, sandbox, decision, decider, channel)
                await self._apply(database, approval, decision, self._people.name_of(decider))
                # Inside the transaction: a decision that cannot be recorded is not taken.
                self._record(sandbox, approval, decider, channel, approval.state)
            else:
                await self._ledger.void(database, approval)
        if sandbox is not None:
            self._changed(approval.sandbox)
        if not self._ledger.is_intact(approval):
            reason = f"approval {approval.id} was altered in the database"
            if sandbox is not None:
                sandbox.recorder.refused(Crossing("http", str(approval.host), None), refusal(reason, None, "critical"))
            raise GatekeeperError(reason)
        return messages.Decided(self._ledger.grant_of(approval) if decision.approve else None, approval.expires)

    def _authorise(
        self,
        approval: Approval,
        sandbox: ControlledSandbox | None,
        decision: messages.Decision,
        decider: Decider,
        channel: str | None,
    ) -> ControlledSandbox:
        state = approval.state_at(time.time())
        # An unspent grant can be withdrawn, but not from chat, where that could be a late or replayed click.
        withdrawing = state == "approved" and not decision.approve and decider.door != "chat"
        if state != "pending" and not withdrawing:
            raise GatekeeperError(f"approval {approval.id} is already {state}")
        if sandbox is None:
            raise GatekeeperError(f"the sandbox of approval {approval.id} has ended, or has another daemon")
        try:
            spec = self._channels.get(channel or "")
            if channel is not None and not (spec and spec.takes_approvals and in_scope(spec, sandbox.judge.sandbox)):
                raise NotAnApprover(f"channel '{channel}' is not for the sandbox of approval {approval.id}")
            self._people.check(decider, approval.rule, sandbox.judge.sandbox, approving=decision.approve)
        except NotAnApprover as error:
            self._record(sandbox, approval, decider, channel, "refused", str(error))
            raise
        longest = approval.read_subject().allow_for
        if decision.allow_for is not None and (longest is None or not decision.approve):
            raise GatekeeperError(f"rule '{approval.rule}' has no `allow_for`, so only this request can be approved")
        if decision.allow_for is not None and longest is not None and decision.allow_for > longest:
            raise GatekeeperError(f"rule '{approval.rule}' lets a host be allowed for at most {span(longest)}")
        return sandbox

    async def _apply(
        self, database: aiosqlite.Connection, approval: Approval, decision: messages.Decision, approver: str
    ) -> None:
        affected = [approval]
        if decision.allow_for is not None or approval.standing:  # it speaks for the whole host
            others = await self._ledger.select(
                database,
                "sandbox = ? AND rule = ? AND host = ? AND credential IS ? AND id != ? AND expires > ? AND "
                + ("state = 'pending'" if decision.approve else "state = 'approved' AND standing"),
                *(approval.sandbox, approval.rule, approval.host, approval.credential, approval.id, time.time()),
            )
            affected += filter(self._ledger.is_intact, others)
        lifetime = decision.allow_for or (self._settings.grant_ttl if decision.approve else self._settings.request_ttl)
        for row in affected:
            row.approver, row.reason, row.expires = approver, decision.reason, math.ceil(time.time() + lifetime)
            row.standing = int(decision.allow_for is not None)
            await self._ledger.change(database, row, "approved" if decision.approve else "denied")
        await self._ledger.announce(database, approval.sandbox)

    def _record(
        self,
        sandbox: ControlledSandbox,
        approval: Approval,
        decider: Decider,
        channel: str | None,
        state: str,
        note: str | None = None,
    ) -> None:
        optional = {"channel": channel, "note": note or approval.reason, "standing": bool(approval.standing)}
        sandbox.recorder.event(
            "approval",
            approval=approval.id,
            state=state,
            approver=self._people.name_of(decider),
            via=decider.door,
            rule=approval.rule,
            **{name: value for name, value in optional.items() if value},
        )
