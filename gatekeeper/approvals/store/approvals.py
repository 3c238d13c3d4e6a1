"""The tables of approvals and of their bodies.

Every row is sealed with the grant key, so that an edit made without the key shows. An intact row changes its state
only in `ApprovalStore.transition`. A whole body is kept only while its approval can still be used.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import astuple, replace

from gatekeeper.approvals.outdated import why_outdated
from gatekeeper.approvals.store.database import Database
from gatekeeper.approvals.store.outbox import Outbox
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.display.push import push_text
from gatekeeper.ipc.messages.chat import FindApprovals
from gatekeeper.policy import grants
from gatekeeper.policy.approval import LIVE, Approval, Step, Subject
from gatekeeper.policy.model import Refused, refusal
from gatekeeper.policy.people import People
from gatekeeper.policy.sandbox_policy import SandboxPolicy

SANDBOX_BYTES = 128 * limits.MIB  # of bodies; twice the largest `approvals.max_body`
ALL_BYTES = 1024 * limits.MIB  # a body no larger than a preview is exempt, so that no sandbox can stop another asking

# Selects rows as the fields of Approval. The one parameter is the time.
SELECT = """
    SELECT *, CASE state WHEN 'pending' THEN (
        SELECT count(*) FROM approvals AS other
        WHERE other.sandbox = approvals.sandbox AND other.rule = approvals.rule AND other.host = approvals.host
        AND other.credential IS approvals.credential AND other.state = 'pending' AND other.id != approvals.id
        AND other.expires > ?
    ) ELSE 0 END FROM approvals
"""
SELECT_BODY = "SELECT content FROM bodies WHERE approval = ?"

_LISTED = 1000  # for a launcher
_ORPHAN_SECONDS = 3600.0  # after which any daemon expires an approval whose own daemon has not
_LIVE = "state IN ('pending', 'approved')"
_READABLE = "seal != '' AND json_valid(subject)"
_APPROVERS = "iif(json_type(subject, '$.approvers') = 'array', json_extract(subject, '$.approvers'), '[]')"
_STATE_NOW = f"CASE WHEN {_LIVE} AND expires <= ? THEN 'expired' ELSE state END"
_SEARCHED = (
    *("id", "rule", "host", "sandbox", "approver", "reason"),
    "json_extract(subject, '$.method') || ' ' || json_extract(subject, '$.url')",
    "json_extract(subject, '$.pod.namespace') || '/' || json_extract(subject, '$.pod.name')",
    *(f"json_extract(subject, '$.{name}')" for name in ("user", "sudo_user", "principal", "labels", "body_preview")),
)


class Altered(GatekeeperError):
    """An approval's row or body is not what was sealed."""

    def __init__(self, approval: Approval) -> None:
        super().__init__(f"approval {approval.id} was altered in the database")
        self.approval = approval


class ApprovalStore:
    """Reads and writes approvals. Each coroutine works inside the caller's `transaction`.

    A row that is read may have been altered: check it with `is_intact` before believing it.
    """

    people: People

    def __init__(self, database: Database, daemon: str, keys: Sequence[bytes]) -> None:
        self.database = database
        self.transaction = database.transaction
        self.outbox = Outbox(database, daemon)
        self.daemon = daemon
        self.keys = keys  # the current one first
        self.max_announced = 1
        self.has_deleted_bodies = False  # since the write-ahead log was last emptied

    def is_intact(self, approval: Approval) -> bool:
        return grants.is_sealed(self.keys, approval.sealed_values, approval.seal)

    def grant_of(self, approval: Approval) -> str:
        return grants.sign(self.keys[0], _covered(approval))

    def is_grant_of(self, approval: Approval, grant: str) -> bool:
        return any(grants.verify(key, _covered(approval), grant) for key in self.keys)

    # Reading.

    async def get(self, approval_id: str | None) -> Approval | None:
        return next(iter(await self._select("id = ?", approval_id)), None)

    async def get_intact(self, approval_id: str) -> Approval | None:
        approval = await self.get(approval_id)
        return approval if approval and self.is_intact(approval) else None

    async def live(self, sandbox: str) -> list[Approval]:
        return await self._select(f"sandbox = ? AND {_LIVE}", sandbox)

    async def for_request(self, sandbox: str, fingerprint: str, host: str | None = None) -> list[Approval]:
        """The approvals and denials in force for one request. With `host`, also those that allow all of that host."""
        return await self._select(
            "sandbox = ? AND state IN ('pending', 'approved', 'denied') AND expires > ?"
            " AND (fingerprint = ? OR (standing AND state = 'approved' AND host = ?))",
            *(sandbox, time.time(), fingerprint, host),
        )

    async def denials(self, sandbox: str, host: str) -> list[Approval]:
        return await self._on_host(sandbox, host, "state = 'denied'")

    async def allowances(self, sandbox: str, host: str) -> list[Approval]:
        """The approvals that allow a whole host."""
        return await self._on_host(sandbox, host, "state = 'approved' AND standing")

    async def siblings(self, of: Approval) -> list[Approval]:
        """The other approvals in the same state, for the same sandbox, host, rule and credential."""
        where = "rule = ? AND credential IS ? AND id != ? AND state = ? AND standing = ?"
        return await self._on_host(of.sandbox, of.host, where, of.rule, of.credential, of.id, of.state, of.standing)

    async def latest(self, user: str | None) -> list[Approval]:
        """The latest approvals of one launcher, or of everyone, newest first."""
        theirs = "? IS NULL OR (json_valid(subject) AND json_extract(subject, '$.user') = ?)"
        return await self._select(f"({theirs}) ORDER BY created DESC LIMIT ?", user, user, _LISTED)

    async def search(self, wanted: FindApprovals) -> tuple[list[Approval], int, int]:
        """One page of what a person may see; how many match in all; and how many of those are pending."""
        now, fetch = time.time(), self.database.fetch
        listed = await fetch(f"SELECT DISTINCT rule, {_APPROVERS} FROM approvals WHERE {_READABLE}")
        seen = [f"{rule} {who}" for rule, who in listed if self.people.may_see(wanted.person, rule, json.loads(who))]
        conditions = [f"rule || ' ' || {_APPROVERS} IN (SELECT value FROM json_each(?))"]
        values: list[object] = [json.dumps(seen)]
        if wanted.state is not None:
            conditions.append(f"{_STATE_NOW} = ?")
            values += [now, wanted.state]
        for columns, text in ((["host"], wanted.host), (["sandbox"], wanted.sandbox), (_SEARCHED, wanted.text)):
            if text := text.strip().casefold():
                conditions.append(" OR ".join(f"instr(casefold({column}), ?)" for column in columns))
                values += [text] * len(columns)
        # Only the ids are sorted, since a row can be large.
        matches = await fetch(
            f"SELECT id, {_STATE_NOW} = 'pending' AS waits FROM approvals"
            f" WHERE CASE WHEN {_READABLE} THEN ({') AND ('.join(conditions)}) END"
            " ORDER BY waits DESC, created DESC, id",
            *(now, *values),
        )
        page = [approval_id for approval_id, _ in matches[wanted.offset : wanted.offset + wanted.limit]]
        rows = await self._select("id IN (SELECT value FROM json_each(?))", json.dumps(page))
        return sorted(rows, key=lambda row: page.index(row.id)), len(matches), sum(waits for _, waits in matches)

    async def body(self, approval: Approval) -> bytes | None:
        """An approval's whole body, or None if none is kept. Raises Altered."""
        return checked_body(approval, await self.database.fetch(SELECT_BODY, approval.id))

    async def body_to_post(self, approval: Approval) -> bytes | None:
        """The body as chat is given it. None also if it was altered, in which case it cannot be approved either."""
        with suppress(Altered):
            return readable(approval.read_subject(), await self.body(approval))
        return None

    async def unfinished(self, before: float) -> list[tuple[str, str]]:
        """Each daemon and sandbox with a live approval from before a time. For a notice, the sandbox is empty."""
        return await self.database.fetch(
            f"SELECT daemon, sandbox FROM approvals WHERE {_LIVE} AND created < ?"
            " UNION SELECT daemon, '' FROM outbox WHERE created < ?",
            *(before, before),
        )

    async def backlog(self) -> tuple[int, int, float | None]:
        """How many of this daemon's approvals are pending, how many notices wait, and since when the oldest has."""
        fetch, own = self.database.fetch, self.daemon
        [(pending,)] = await fetch("SELECT count(*) FROM approvals WHERE state = 'pending' AND daemon = ?", own)
        [(waiting, oldest)] = await fetch("SELECT count(*), min(created) FROM outbox WHERE daemon = ?", own)
        return pending, waiting, oldest

    # Changing state.

    async def add(self, approval: Approval, body: bytes) -> None:
        """Saves a new pending approval. Raises Refused if there is no room for it."""
        if len(await self._pending(approval.sandbox)) >= limits.PENDING_APPROVALS:
            raise _no_room(approval, f"the sandbox already has {limits.PENDING_APPROVALS} approvals waiting")
        if body:
            await self._add_body(approval, body)
        await self._save(approval)
        await self.outbox.recount(approval)

    async def transition(self, approval: Approval, step: Step, **fields: object) -> None:
        """Moves an approval to its next state, sets the given fields, and tells the channels that know of it."""
        was_pending = approval.state == "pending"
        approval.advance(step)
        for name, value in fields.items():
            setattr(approval, name, value)
        await self._save(approval)
        if approval.state not in LIVE or approval.standing:
            await self._delete_bodies("approval = ?", approval.id)
        await self.outbox.follow_up(approval)
        if was_pending:
            await self.outbox.recount(approval)

    async def cancel(self, approval: Approval, why: str | None) -> None:
        await self.transition(approval, Step("cancel", time.time(), note=why))

    async def void(self, approval: Approval) -> None:
        """Ends an altered row, whatever state it claims. It is not sealed again, so chat never shows what it says."""
        statement = "UPDATE approvals SET state = 'cancelled', reason = ?, seal = '' WHERE id = ?"
        await self.database.execute(statement, "it was altered in the database", approval.id)
        await self._delete_bodies("approval = ?", approval.id)

    async def cancel_all(self, sandbox: str, why: str) -> None:
        await self._end(await self.live(sandbox), why)

    async def cancel_outdated(self, approvals: list[Approval], policy: SandboxPolicy) -> None:
        """Cancels those of a sandbox's approvals that its configuration no longer supports."""
        for approval in approvals:
            is_live = self.is_intact(approval) and approval.state_at(time.time()) in LIVE
            if is_live and (why := why_outdated(approval, policy, self.people)):
                await self.cancel(approval, why)

    async def expire_due(self) -> set[str]:
        """Expires this daemon's approvals whose time is over, and gives their sandboxes."""
        due = await self._select(f"{_LIVE} AND daemon = ? AND expires <= ?", self.daemon, time.time())
        await self._end(due, None)
        return {approval.sandbox for approval in due}

    # Other changes.

    async def prolong(self, approval: Approval, until: int) -> None:
        await self._save(replace(approval, expires=until))

    async def announce(self, sandbox: str) -> None:
        """Queues a sandbox's oldest pending approvals for the channels, until `max_announced` of them are there."""
        pending = await self._pending(sandbox)
        waiting = [approval_id for approval_id, announced in pending if not announced]
        for approval_id in waiting[: max(0, self.max_announced - len(pending) + len(waiting))]:
            await self.database.execute("UPDATE approvals SET announced = 1 WHERE id = ?", approval_id)
            if approval := await self.get_intact(approval_id):
                await self.outbox.announce(approval)

    async def adopt(self, sandbox: str) -> None:
        """Makes a sandbox's approvals this daemon's."""
        await self.database.execute("UPDATE approvals SET daemon = ? WHERE sandbox = ?", self.daemon, sandbox)

    async def use_keys(self, keys: Sequence[bytes]) -> None:
        """Seals every intact row with the first of these keys, so that no approval depends on an older one."""
        self.keys = [*keys, *self.keys]
        try:
            for (approval_id,) in await self.database.fetch("SELECT id FROM approvals"):
                [row] = await self._select("id = ?", approval_id)
                if not grants.is_sealed(keys[:1], row.sealed_values, row.seal) and self.is_intact(row):
                    await self._save(row)
        finally:
            self.keys = keys

    async def prune(self, keep: float) -> None:
        """Deletes the approvals that expired more than `keep` seconds ago, and the bodies that none can use."""
        now, execute = time.time(), self.database.execute
        await execute("DELETE FROM approvals WHERE expires < ? AND id NOT IN (SELECT approval FROM outbox)", now - keep)
        orphaned = f"{_LIVE} AND expires <= ? AND id IN (SELECT approval FROM bodies)"
        await self._end(await self._select(orphaned, now - _ORPHAN_SECONDS), None)
        # A daemon of format 1 ends an approval without deleting its body.
        await self._delete_bodies(f"approval NOT IN (SELECT id FROM approvals WHERE {_LIVE})")
        await execute("DELETE FROM posts WHERE approval NOT IN (SELECT id FROM approvals)")

    async def _select(self, where: str, *values: object) -> list[Approval]:
        return [Approval(*row) for row in await self.database.fetch(f"{SELECT} WHERE {where}", time.time(), *values)]

    async def _on_host(self, sandbox: str, host: str, where: str, *values: object) -> list[Approval]:
        same_host = "sandbox = ? AND host = ? AND expires > ?"
        return await self._select(f"{same_host} AND {where}", sandbox, host, time.time(), *values)

    async def _pending(self, sandbox: str) -> list[tuple[str, int]]:
        """The id of each, oldest first, and whether it has been announced."""
        query = "SELECT id, announced FROM approvals WHERE sandbox = ? AND state = 'pending' AND expires > ?"
        return await self.database.fetch(f"{query} ORDER BY created", sandbox, time.time())

    async def _save(self, approval: Approval) -> None:
        approval.seal = grants.seal(self.keys[0], approval.sealed_values)
        row = astuple(approval)[:-1]
        await self.database.execute(f"INSERT OR REPLACE INTO approvals VALUES ({', '.join('?' * len(row))})", *row)

    async def _end(self, approvals: list[Approval], why: str | None) -> None:
        for approval in approvals:
            if not self.is_intact(approval):
                await self.void(approval)
            elif approval.expires <= time.time():
                await self.transition(approval, Step("expire", approval.expires))
            else:
                await self.cancel(approval, why)

    async def _add_body(self, approval: Approval, body: bytes) -> None:
        query = "SELECT total(size), total(size * (sandbox = ?)) FROM bodies"
        [(in_all, its_own)] = await self.database.fetch(query, approval.sandbox)
        reason = "the body does not fit beside {} other requests that wait for approval ({} MiB)"
        if its_own + len(body) > SANDBOX_BYTES:
            raise _no_room(approval, reason.format("the sandbox's", SANDBOX_BYTES // limits.MIB))
        if in_all + len(body) > ALL_BYTES and len(body) > limits.PREVIEW_BYTES:
            raise _no_room(approval, reason.format("this host's", ALL_BYTES // limits.MIB))
        await self.database.execute(
            "INSERT INTO bodies VALUES (?, ?, ?, ?)", approval.id, approval.sandbox, len(body), body
        )

    async def _delete_bodies(self, where: str, *values: object) -> None:
        if await self.database.execute(f"DELETE FROM bodies WHERE {where}", *values):
            self.has_deleted_bodies = True


def checked_body(approval: Approval, rows: Iterable[Any]) -> bytes | None:
    """The body among the rows that SELECT_BODY gave. None if none is kept. Raises Altered."""
    expected = approval.read_subject().stored_sha256
    if expected is None or approval.state not in LIVE or approval.standing:
        return None
    content = next((row[0] for row in rows), b"")
    if not isinstance(content, bytes) or hashlib.sha256(content).hexdigest() != expected:
        raise Altered(approval)
    return content or None


def readable(subject: Subject, content: bytes | None) -> bytes | None:
    """A stored body as an approver is given it: a push as text, and any other as it was sent."""
    if content is None or subject.repository is None:
        return content
    return push_text(subject.repository, content).encode()


def _covered(row: Approval) -> grants.GrantClaims:
    """The fields of a row that its grant covers."""
    return grants.GrantClaims(
        row.id, row.sandbox, row.rule, row.credential, row.fingerprint, row.approver or "", row.expires
    )


def _no_room(approval: Approval, reason: str) -> Refused:
    return Refused(replace(refusal(reason, "Wait for those to be decided."), rules=(approval.rule,)))
