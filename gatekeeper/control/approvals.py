"""A sandbox's side of approvals: asking and spending. Each is one transaction, so a grant is spent at most once."""

import math
import secrets
import time

import aiosqlite
import msgspec

from gatekeeper import limits
from gatekeeper.approval import Approval, Subject
from gatekeeper.config import schema
from gatekeeper.control.history import recent_crossings
from gatekeeper.control.ledger import Ledger
from gatekeeper.control.store import Store
from gatekeeper.ipc import messages
from gatekeeper.policy import grants
from gatekeeper.policy.judge import Judge
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.policy.rules import Rule
from gatekeeper.records.journal import Journal


class Approvals:
    """One per sandbox."""

    def __init__(self, judge: Judge, store: Store, ledger: Ledger, journal: Journal) -> None:
        self._judge = judge
        self._sandbox = judge.sandbox.id
        self._store = store
        self._ledger = ledger
        self._journal = journal
        self._spent: set[str] = set()  # a seal cannot show that a row was put back as it once was
        self._given: set[str] = set()  # withdrawing a grant changes its terms, which does not make it a forgery

    @property
    def _settings(self) -> schema.Approvals:
        return self._judge.policy.config.approvals

    async def ask(self, ask: messages.Ask, rules: list[Rule]) -> messages.Answer:
        if ask.request is None:
            fingerprint = grants.connection_fingerprint(ask.host, ask.port)
        else:
            fingerprint = grants.request_fingerprint(
                ask.request, f"{ask.body_kind}:{ask.body_digest}", self._settings.ignore_headers
            )
        async with self._store.transaction(durable=True) as database:
            await self._check_grants(database, ask)
            found = await self._ledger.select(
                database,
                "sandbox = ? AND state IN ('pending', 'approved', 'denied') AND expires > ?"
                " AND (fingerprint = ? OR (standing AND state = 'approved' AND host = ?))",
                *(self._sandbox, time.time(), "" if ask.standing_only else fingerprint, ask.host),
            )
            altered = [row for row in found if not self._ledger.is_intact(row) or row.id in self._spent]
            for approval in altered:
                await self._ledger.void(database, approval)
            if not altered:
                answer = await self._answer(database, ask, rules, fingerprint, found)
        if altered:
            raise Refused(_forged(f"approval {altered[0].id} was altered in the database", ask))
        if answer.state == "granted":
            self._spent.update(row.id for row in found if row.state == "used")
        return answer

    async def status(self, approval_id: str) -> messages.ApprovalStatus:
        async with self._store.transaction() as database:
            found = await self._ledger.select(database, "id = ? AND sandbox = ?", approval_id, self._sandbox)
        if not found:
            return messages.ApprovalStatus(None)
        if not self._ledger.is_intact(approval := found[0]):
            return messages.ApprovalStatus("cancelled")
        state = approval.state_at(time.time())
        grant = self._ledger.grant_of(approval) if state == "approved" else None
        if grant is not None:
            self._given.add(grant)
        return messages.ApprovalStatus(state, grant, approval.reason)

    async def cancel(self) -> None:
        async with self._store.transaction() as database:
            await self._ledger.end(database, "cancelled", "sandbox = ?", self._sandbox)

    async def _check_grants(self, database: aiosqlite.Connection, ask: messages.Ask) -> None:
        for grant in ask.grants:
            named = grants.approval_named_by(grant)
            found = await self._ledger.select(database, "id = ? AND sandbox = ?", named, self._sandbox)
            if grant in self._given and any(row.state == "denied" for row in found):
                continue
            if not any(grants.verify(key, row.terms, grant) for row in found for key in self._ledger.keys):
                raise Refused(_forged("the request carries a grant that this sandbox was never given", ask))

    async def _answer(
        self,
        database: aiosqlite.Connection,
        ask: messages.Ask,
        rules: list[Rule],
        fingerprint: str,
        found: list[Approval],
    ) -> messages.Answer:
        usable = [row for row in found if row.credential == ask.credential and row.rule in ask.rules]
        may_stand = {rule.name for rule in rules if rule.spec.allow_for}  # a reload may have taken that away
        usable = [row for row in usable if not row.standing or row.rule in may_stand]
        live = {row.rule: row for row in sorted(usable, key=lambda row: row.standing and row.state == "approved")}
        if denied := [row for row in live.values() if row.state == "denied"]:
            return _answer("denied", denied[:1])
        for rule in rules:
            if rule.name not in live and ask.standing_only:
                return messages.Answer("pending", [], [], rule.name)
            if rule.name not in live:
                live[rule.name] = await self._create(database, ask, rule, fingerprint)
        needed = [live[name] for name in ask.rules]
        if pending := [approval for approval in needed if approval.state == "pending"]:
            await self._ledger.announce(database, self._sandbox)
            return _answer("pending", pending[:1])
        for approval in needed:
            if not approval.standing:
                await self._ledger.change(database, approval, "used")
        return _answer("granted", needed)

    async def _create(
        self, database: aiosqlite.Connection, ask: messages.Ask, rule: Rule, fingerprint: str
    ) -> Approval:
        now = time.time()
        count = "SELECT count(*) FROM approvals WHERE sandbox = ? AND state = 'pending' AND expires > ?"
        [(waiting,)] = await database.execute_fetchall(count, (self._sandbox, now))
        if waiting >= limits.PENDING_APPROVALS:
            reason = f"the sandbox already has {limits.PENDING_APPROVALS} approvals waiting"
            raise Refused(msgspec.structs.replace(refusal(reason, "Wait for those to be decided."), rules=(rule.name,)))
        approval = Approval(
            id=secrets.token_hex(6),
            sandbox=self._sandbox,
            rule=rule.name,
            credential=ask.credential,
            host=ask.host,
            fingerprint=fingerprint,
            state="pending",
            standing=0,
            created=now,
            expires=math.ceil(now + self._settings.request_ttl),
            approver=None,
            reason=None,
            subject=msgspec.json.encode(self._subject(ask, rule)).decode(),
            daemon=self._ledger.daemon,
        )
        await self._ledger.save(database, approval)
        return approval

    def _subject(self, ask: messages.Ask, rule: Rule) -> Subject:
        sandbox = self._judge.sandbox
        subject = Subject(
            *(self._journal.node, sandbox.user, sandbox.principal, sandbox.labels, rule.why, ask.host, ask.port),
            host_listed=ask.host in rule.spec.hosts,
            allow_for=rule.spec.allow_for,
            recent=recent_crossings(self._journal.files().readable[0], sandbox.id),
        )
        if ask.request is None:
            return subject
        preview = ask.body_preview[: limits.PREVIEW_BYTES]
        return msgspec.structs.replace(
            subject,
            method=ask.request.method,
            url=ask.request.url,
            headers=[(name.decode("latin-1"), value.decode("latin-1")) for name, value in ask.request.headers],
            body_kind=ask.body_kind,
            body_bytes=ask.body_bytes,
            body_sha256=ask.body_digest,
            body_preview=preview.decode(errors="backslashreplace"),
            body_cut=len(preview) < ask.body_bytes,
        )


def _answer(state: messages.AnswerState, approvals: list[Approval]) -> messages.Answer:
    approvers = list(dict.fromkeys(approval.approver for approval in approvals if approval.approver))
    ids = [approval.id for approval in approvals]
    return messages.Answer(state, ids, approvers, approvals[0].rule, approvals[0].reason)


def _forged(reason: str, ask: messages.Ask) -> Verdict:
    return Verdict("deny", reason, ask.rules, severity="critical")
