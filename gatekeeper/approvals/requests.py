"""A sandbox's side of approvals: asking and spending. Each is one transaction, so a grant is spent at most once."""

import math
import secrets
import time

import msgspec
from msgspec.structs import replace

from gatekeeper.approvals.replays import EarlierGrants
from gatekeeper.approvals.store.approvals import Altered, ApprovalStore
from gatekeeper.approvals.submissions import Submission, read_submission
from gatekeeper.audit.history import recent_crossings
from gatekeeper.audit.recorder import Recorder
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Tasks, retry
from gatekeeper.ipc.messages.traffic import Answer, AnswerState, ApprovalStatus, Ask
from gatekeeper.linux.files import sealed_file
from gatekeeper.policy import grants, retries, schema
from gatekeeper.policy.approval import LIVE, SANDBOX_ENDED, Approval, Step, Subject
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.policy.rules.rule import Rule
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_CANCEL_SECONDS = 5.0  # how long a request waits for a cut's cancellations to be saved
_STORED_IN_PART = "only the start of its body was stored, so the request was asked about again"


class SandboxApprovals:
    """Answers one sandbox's requests that need approval."""

    def __init__(
        self,
        policy: SandboxPolicy,
        recorder: Recorder,
        store: ApprovalStore,
        writer: RecordWriter,
        earlier: EarlierGrants,
    ) -> None:
        self.policy = policy
        self.recorder = recorder
        self.ended: set[str] = set()  # spent or denied, since a seal cannot show that a row was put back as it once was
        self._sandbox = policy.sandbox.id
        self._store = store
        self._writer = writer
        self._earlier = earlier
        self._given: set[str] = set()  # withdrawing a grant changes what it covers, which does not make it a forgery
        self._cancelling = Tasks(essential=True)

    @property
    def _settings(self) -> schema.Approvals:
        return self.policy.compiled.config.approvals

    async def ask(self, ask: Ask) -> Answer:
        """Spends a request's grants if it has them all, and otherwise asks for those that it lacks. Raises Refused."""
        await self._cancelling.wait(_CANCEL_SECONDS)
        if self._cancelling:  # undoing a cut must not bring back the grants that it was to cancel
            raise GatekeeperError("gatekeeper's database has yet to cancel the sandbox's earlier approvals")
        rules = self._asking_rules(ask)
        submission = await read_submission(ask, rules, self._settings)
        try:
            async with self._store.transaction(durable=True):
                await self._check_grants(ask)
                if submission.as_bytes and await self._store.for_request(
                    self._sandbox, submission.as_bytes.fingerprint
                ):
                    submission = submission.as_bytes
                found = await self._matching(ask, submission)
                answer = await self._answer(ask, rules, submission, found)
        except Altered as altered:
            async with self._store.transaction(durable=True):
                await self._store.void(altered.approval)
            raise Refused(_forged(str(altered), ask)) from None
        self.ended.update(row.id for row in found if row.state == "used")
        return answer

    async def status(self, approval_id: str) -> ApprovalStatus:
        async with self._store.transaction():
            approval = await self._own(approval_id)
        if approval is None:
            return ApprovalStatus(None)
        if not self._store.is_intact(approval):
            return ApprovalStatus("cancelled")
        state = approval.state_at(time.time())
        grant = self._store.grant_of(approval) if state == "approved" else None
        if grant is not None:
            self._given.add(grant)
        return ApprovalStatus(state, grant, approval.reason)

    async def cancel(self) -> None:
        async with self._store.transaction():
            why = "its sandbox was cut off" if self.policy.is_cut else SANDBOX_ENDED
            await self._store.cancel_all(self._sandbox, why)

    def cancel_if_cut(self) -> None:
        """Starts to cancel the sandbox's approvals if it is cut off. That is tried again until it is saved."""
        if self.policy.is_cut and not self._cancelling:
            self._cancelling.start(retry("cancelling approvals", self.cancel))

    async def _own(self, approval_id: str | None) -> Approval | None:
        approval = await self._store.get(approval_id)
        return approval if approval and approval.sandbox == self._sandbox else None

    def _asking_rules(self, ask: Ask) -> list[Rule]:
        """The rules that the caller names. Raises Refused unless each of them does ask about this destination."""
        host_rules, where = self.policy.for_host(ask.host, ask.port), (ask.host, ask.port)
        asking = {rule.name: rule for rule in host_rules.named(ask.rules) if rule.action == "ask"}
        is_shown = (ask.request.host, ask.request.port) == where if ask.request else host_rules.raw
        if ask.login is not None or host_rules.is_postgres:  # only the broker can name a credential
            is_shown = host_rules.is_postgres and ask.login is not None and ask.credential is not None
        if host_rules.barred or not asking.keys() >= set(ask.rules) or not is_shown:
            raise Refused(host_rules.barred or refusal("no rule asks about this"))
        return [asking[name] for name in ask.rules]

    async def _check_grants(self, ask: Ask) -> None:
        for grant in ask.grants:
            row = await self._own(grants.approval_named_by(grant))
            if row and row.state == "denied" and grant in self._given:
                continue
            if not (row and self._store.is_grant_of(row, grant)):
                raise Refused(_forged("the request carries a grant that this sandbox was never given", ask))

    async def _matching(self, ask: Ask, submission: Submission) -> list[Approval]:
        """The approvals that apply to this very request, or to its whole host. Raises Altered."""
        found = await self._store.for_request(self._sandbox, submission.fingerprint, ask.host)
        for row in found:
            if not self._store.is_intact(row) or await self._was_put_back(row):
                raise Altered(row)
        await self._store.cancel_outdated(found, self.policy)
        for row in found:
            if row.state in LIVE and not row.standing and _needs_asking_again(row):
                await self._store.cancel(row, _STORED_IN_PART)
        in_force = [row for row in found if row.state != "cancelled"]
        return [row for row in in_force if row.credential == ask.credential and row.rule in ask.rules]

    async def _was_put_back(self, row: Approval) -> bool:
        return row.state in LIVE and (row.id in self.ended or await self._earlier.has_ended(row))

    async def _denied_alike(self, ask: Ask, submission: Submission) -> list[Approval]:
        """The denials of the same method, URL and body, under any rule and with any headers. Raises Altered."""
        denials = await self._store.denials(self._sandbox, ask.host)
        for row in denials:
            if not self._store.is_intact(row):
                raise Altered(row)
        return [
            row for row in denials if (shown := row.read_subject()).port == ask.port and submission.may_repeat(shown)
        ]

    async def _answer(self, ask: Ask, rules: list[Rule], submission: Submission, found: list[Approval]) -> Answer:
        if denied := [row for row in found if row.state == "denied"]:
            return _answer("denied", denied[:1])
        allows_host = any(row.standing for row in found) and not ask.is_too_large
        if allows_host and (alike := await self._denied_alike(ask, submission)):
            if ask.standing_only:
                return _answer("pending", alike[:1])
            # Only an approver who had this very request before them overrules the denial of one like it.
            found = [row for row in found if row.fingerprint == submission.fingerprint and not _went_with_another(row)]
        live = {row.rule: row for row in sorted(found, key=lambda row: row.standing)}
        # Every approver of one request is shown the same try of it.
        first = min((row for row in live.values() if not row.standing), key=lambda row: row.created, default=None)
        for rule in rules:
            if rule.name not in live and ask.standing_only:
                return Answer("pending", [], [], rule.name)
            if rule.name not in live:
                shown = await self._as_shown(first, submission) if first else submission
                live[rule.name] = await self._create(ask, rule, shown)
        needed = [live[name] for name in ask.rules]
        if pending := [approval for approval in needed if approval.state == "pending"]:
            await self._store.announce(self._sandbox)
            return _answer("pending", pending[:1])
        answer = _answer("granted", needed)
        if first is not None:
            answer = self._with_what_to_send(answer, await self._as_shown(first, submission), submission)
        for approval in needed:
            if not approval.standing:
                await self._store.transition(approval, Step("use", time.time()))
        return answer

    async def _as_shown(self, approval: Approval, submission: Submission) -> Submission:
        """The try of this request that an approval holds. Raises Altered."""
        if submission.request is None or submission.body is None:
            return submission
        subject = approval.read_subject()
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in subject.headers]
        content = await self._store.body(approval)
        if content is None:  # it is empty, or format 1 stored it
            content = subject.body_preview.encode() if subject.body_kind == "mcp" else submission.body.content
        request = replace(submission.request, headers=headers)
        body = submission.body._replace(content=content, digest=subject.body_sha256 or submission.body.digest)
        return submission._replace(request=request, body=body)

    def _with_what_to_send(self, answer: Answer, shown: Submission, submission: Submission) -> Answer:
        if shown.request and submission.request:
            ignored = self._settings.ignore_headers
            answer = replace(
                answer, headers=retries.headers_to_send(shown.request.headers, submission.request.headers, ignored)
            )
        if shown.body and submission.body and (submission.kind != "bytes" or submission.as_bytes):
            body = retries.body_to_send(submission.kind, shown.body.content, submission.body.content)
            answer = replace(answer, body=sealed_file(body))
        return answer

    async def _create(self, ask: Ask, rule: Rule, submission: Submission) -> Approval:
        sandbox, now = self.policy.sandbox, time.time()
        subject = Subject(
            *(self._writer.node, sandbox.user, sandbox.principal, sandbox.labels, rule.why, ask.host, ask.port),
            host_listed=ask.host in rule.spec.hosts,
            allow_for=rule.spec.allow_for,
            recent=recent_crossings(self._writer.files().readable[0], sandbox.id),
            sudo_user=sandbox.sudo_user,
            pod=sandbox.pod,
            marks=sandbox.marks,
            rule_digest=grants.rule_digest(rule.spec),
            approvers=self._store.people.listed_for(rule.name),
        )
        approval = Approval(
            id=secrets.token_hex(6),
            sandbox=sandbox.id,
            rule=rule.name,
            credential=ask.credential,
            host=ask.host,
            fingerprint=submission.fingerprint,
            state="pending",
            standing=0,
            created=now,
            expires=math.ceil(now + self._settings.request_ttl),
            approver=None,
            reason=None,
            subject=msgspec.json.encode(submission.added_to(subject)).decode(),
            daemon=self._store.daemon,
        )
        await self._store.add(approval, submission.body.content if submission.body else b"")
        return approval


def _needs_asking_again(approval: Approval) -> bool:
    """Whether format 1 stored too little of it to be approved, or to be sent as it was shown."""
    subject = approval.read_subject()
    return subject.is_partial and (approval.state == "pending" or subject.body_kind == "mcp")


def _went_with_another(approval: Approval) -> bool:
    """Whether it was approved because its host was allowed from another request."""
    decision = approval.last_decision()
    return bool(approval.standing and decision and decision.note)


def _answer(state: AnswerState, approvals: list[Approval]) -> Answer:
    approvers = list(dict.fromkeys(approval.approver for approval in approvals if approval.approver))
    ids = [approval.id for approval in approvals]
    until = min((approval.expires for approval in approvals if approval.standing), default=None)
    return Answer(state, ids, approvers, approvals[0].rule, approvals[0].reason, until=until)


def _forged(reason: str, ask: Ask) -> Verdict:
    return Verdict("deny", reason, ask.rules, severity="critical")
