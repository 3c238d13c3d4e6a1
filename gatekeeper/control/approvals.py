"""Asking, deciding and spending. Each is one transaction, so a grant is spent at most once."""

import math
import secrets
import time

import aiosqlite
import msgspec

from gatekeeper import limits
from gatekeeper.config import schema
from gatekeeper.control.approval import Approval, Subject
from gatekeeper.control.store import Store
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.policy import grants
from gatekeeper.policy.model import Identity, Refused, Verdict, refusal
from gatekeeper.records.recorder import Recorder


class Approvals:
    def __init__(self, store: Store, key: bytes, daemon: str, settings: schema.Approvals) -> None:
        self._store = store
        self._key = key
        self._daemon = daemon
        self._settings = settings

    async def ask(self, sandbox: Identity, ask: messages.Ask) -> messages.Answer:
        if ask.request is None:
            fingerprint = grants.connection_fingerprint(ask.host, ask.port)
        else:
            fingerprint = grants.request_fingerprint(ask.request, ask.body_digest, self._settings.ignore_headers)
        async with self._store.transaction() as database:
            now = time.time()
            for grant in ask.grants:
                named = await _fetch(database, grants.approval_named_by(grant) or "")
                if named is None or named.sandbox != sandbox.id or not grants.verify(self._key, named.terms, grant):
                    raise Refused(_forged("the request carries a grant that this sandbox was never given", ask))
            rows = await database.execute_fetchall(
                "SELECT * FROM approvals WHERE sandbox = ? AND fingerprint = ? AND credential IS ?"
                " AND state IN ('pending', 'approved', 'denied') AND expires > ?",
                (sandbox.id, fingerprint, ask.credential, now),
            )
            live = {approval.rule: approval for approval in map(Approval.from_row, rows) if approval.rule in ask.rules}
            for approval in live.values():
                if approval.state == "denied":
                    return _answer("denied", [approval])
                if approval.state == "approved" and not grants.verify(self._key, approval.terms, approval.grant or ""):
                    raise Refused(_forged(f"approval {approval.id} was altered in the database", ask))
            for rule in ask.rules:
                if rule not in live:
                    live[rule] = await self._create(database, sandbox, ask, rule, fingerprint)
            needed = [live[rule] for rule in ask.rules]
            if pending := [approval for approval in needed if approval.state == "pending"]:
                return _answer("pending", pending[:1])
            spend = "UPDATE approvals SET state = 'used', grant = NULL WHERE id = ?"
            await database.executemany(spend, [(approval.id,) for approval in needed])
            return _answer("granted", needed)

    async def find(self, approval_id: str) -> Approval | None:
        async with self._store.transaction() as database:
            return await _fetch(database, approval_id)

    async def decide(self, decision: messages.Decide, approver: str, recorder: Recorder) -> messages.Decided:
        async with self._store.transaction() as database:
            approval, now = await _fetch(database, decision.approval), time.time()
            if approval is None:
                raise GatekeeperError(f"there is no approval {decision.approval}")
            state = approval.state_at(now)
            # A grant that has not been spent can still be withdrawn.
            if state != "pending" and (decision.approve or state != "approved"):
                raise GatekeeperError(f"approval {approval.id} is already {state}")
            lifetime = self._settings.grant_ttl if decision.approve else self._settings.request_ttl
            approval.approver, approval.expires = approver, math.ceil(now + lifetime)
            state = "approved" if decision.approve else "denied"
            grant = grants.sign(self._key, approval.terms) if decision.approve else None
            await database.execute(
                "UPDATE approvals SET state = ?, approver = ?, reason = ?, expires = ?, grant = ? WHERE id = ?",
                (state, approver, decision.reason, approval.expires, grant, approval.id),
            )
            # Inside the transaction: a decision that cannot be recorded is not taken.
            recorder.event("approval", approval=approval.id, state=state, approver=approver, rule=approval.rule)
            return messages.Decided(grant, approval.expires)

    async def cancel(self, sandbox: str) -> None:
        async with self._store.transaction() as database:
            await database.execute(
                "UPDATE approvals SET state = 'cancelled', grant = NULL"
                " WHERE sandbox = ? AND state IN ('pending', 'approved') AND expires > ?",
                (sandbox, time.time()),
            )

    async def _create(
        self,
        database: aiosqlite.Connection,
        sandbox: Identity,
        ask: messages.Ask,
        rule: str,
        fingerprint: str,
    ) -> Approval:
        now = time.time()
        count = "SELECT count(*) FROM approvals WHERE sandbox = ? AND state = 'pending' AND expires > ?"
        [(waiting,)] = await database.execute_fetchall(count, (sandbox.id, now))
        if waiting >= limits.PENDING_APPROVALS:
            reason = f"the sandbox already has {limits.PENDING_APPROVALS} approvals waiting"
            raise Refused(msgspec.structs.replace(refusal(reason, "Wait for those to be decided."), rules=(rule,)))
        approval = Approval(
            id=secrets.token_hex(6),
            daemon=self._daemon,
            sandbox=sandbox.id,
            rule=rule,
            credential=ask.credential,
            fingerprint=fingerprint,
            state="pending",
            created=now,
            expires=math.ceil(now + self._settings.request_ttl),
            approver=None,
            reason=None,
            grant=None,
            subject=msgspec.json.encode(_subject(sandbox, ask)).decode(),
        )
        row = msgspec.structs.astuple(approval)
        await database.execute(f"INSERT INTO approvals VALUES ({', '.join('?' * len(row))})", row)
        return approval


async def _fetch(database: aiosqlite.Connection, approval_id: str) -> Approval | None:
    rows = await database.execute_fetchall("SELECT * FROM approvals WHERE id = ?", [approval_id])
    return next(map(Approval.from_row, rows), None)


def _subject(sandbox: Identity, ask: messages.Ask) -> Subject:
    subject = Subject(sandbox.user, sandbox.principal, sandbox.labels, ask.host, ask.port)
    if ask.request is None:
        return subject
    return msgspec.structs.replace(
        subject,
        method=ask.request.method,
        url=ask.request.url,
        headers=[(name.decode("latin-1"), value.decode("latin-1")) for name, value in ask.request.headers],
        body_bytes=ask.body_bytes,
        body_sha256=ask.body_digest,
        body_preview=ask.body_preview[: limits.PREVIEW_BYTES].decode(errors="backslashreplace"),
    )


def _answer(state: messages.AnswerState, approvals: list[Approval]) -> messages.Answer:
    approvers = list(dict.fromkeys(approval.approver for approval in approvals if approval.approver))
    return messages.Answer(
        state, [approval.id for approval in approvals], approvers, approvals[0].rule, approvals[0].reason
    )


def _forged(reason: str, ask: messages.Ask) -> Verdict:
    return Verdict("deny", reason, ask.rules, severity="critical")
