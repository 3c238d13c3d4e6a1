"""Control's approvals on a real database, with no other process."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

from msgspec import json
from msgspec.structs import replace

from gatekeeper.approvals.maintenance import Maintenance
from gatekeeper.approvals.service import ApprovalService
from gatekeeper.approvals.store.approvals import ApprovalStore
from gatekeeper.approvals.store.database import Database
from gatekeeper.ipc.messages.chat import FindApprovals, GetBody
from gatekeeper.ipc.messages.traffic import Ask
from gatekeeper.linux.files import sealed_file
from gatekeeper.policy.approval import Approval, Decision
from gatekeeper.policy.model import Identity, Request
from gatekeeper.policy.people import Decider
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from tests.policy.judging import policy_of

PEOPLE = "people: {lead: {user: lead}, oncall: {user: oncall}, audit: {user: audit}}\n"
SETTINGS = f"{PEOPLE}approvers: [lead, oncall]\n"
BOX = Identity("box-1", "ada", "ada", {})


class Approving:
    def __init__(self, database, key, daemon):
        self.events = []
        audit = SimpleNamespace(readable=[sealed_file(b"")])
        writer = SimpleNamespace(node="host.test", files=lambda: audit, until_free=lambda: asyncio.sleep(0))
        self.store = ApprovalStore(database, daemon, [key])
        self.service = ApprovalService(self.store, "root", writer, lambda _: None)
        self.sandboxes = self.service.sandboxes
        self.maintenance = Maintenance(self.service)

    def configure(self, *rules, settings=SETTINGS):
        self.policy = policy_of(*rules, settings=settings).compiled
        for sandbox in self.sandboxes.values():
            sandbox.policy.revise(self.policy, is_cut=False)
        self.service.configure(self.policy.config)

    def add(self, identity):
        policy = SandboxPolicy(self.policy, identity)
        recorder = SimpleNamespace(event=lambda _, **fields: self.events.append(fields), refused=lambda *_: None)
        self.service.add_sandbox(policy, recorder)

    async def ask(self, target="/", body=b"", headers=(), *, box=None, **fields):
        """As a lane does for a POST, under every rule that asks about its host."""
        url, sandbox = urlsplit(target), self.sandboxes[box or next(iter(self.sandboxes))]
        request = Request("POST", "https", url.hostname or "a.test", 443, url.path, list(headers))
        rules = [rule for rule in sandbox.policy.for_host(request.host, 443).rules if rule.action == "ask"]
        ask = Ask(sandbox.policy.sandbox.id, request.host, 443, tuple(r.name for r in rules), None, request)
        return await sandbox.ask(replace(ask, body=body, **fields))

    async def pending(self, *arguments, **fields):
        answer = await self.ask(*arguments, **fields)
        assert answer.state == "pending"
        return answer.approvals[0]

    async def decide(self, approval, approve=True, by="lead", via="page", **fields):
        return await self.service.decide(Decision(approval, approve, **fields), Decider(via, by, via == "command"))

    async def row(self, approval):
        async with self.store.transaction():
            return await self.store.get(approval)

    async def body(self, person, approval):
        content = (await self.service.get_body(GetBody(person, approval))).content
        return content and content.read_all()

    async def find(self, person, **filters):
        found = await self.service.find(FindApprovals(person, **filters))
        return json.decode(found.rows.read_all(), type=list[Approval]), found.total, found.pending

    async def sql(self, statement, *values):
        async with self.store.transaction():
            return await self.store.database.fetch(statement, *values)


@asynccontextmanager
async def approving(path, *rules, settings=SETTINGS, key=b"k" * 32, daemon="run-1", box=BOX):
    database = await Database.open(path)
    try:
        control = Approving(database, key, daemon)
        control.configure(*rules, settings=settings)
        control.add(box)
        yield control
    finally:
        await database.close()
