"""A daemon's sandboxes: attaching, resuming, marking, cutting and releasing them."""

import asyncio
import os
import secrets
import shlex
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from gatekeeper.attach import registry
from gatekeeper.attach.gateway.pins import Pins
from gatekeeper.attach.liveness import Entry, locate, note_process, processes_by_namespace, this_boot
from gatekeeper.audit.head import RecordNotWritten
from gatekeeper.audit.recorder import Recorder
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import Tasks, retry
from gatekeeper.core.text import clipped
from gatekeeper.daemon.supervisor import launches
from gatekeeper.daemon.supervisor.authorities import Authority
from gatekeeper.daemon.supervisor.container_marks import ContainerMarks
from gatekeeper.daemon.supervisor.launches import Tickets
from gatekeeper.daemon.supervisor.loaded_config import LoadedConfig
from gatekeeper.daemon.supervisor.permits import Permits, holder_of
from gatekeeper.daemon.supervisor.process import WorkerProcess, say
from gatekeeper.daemon.supervisor.registry import SandboxRegistry
from gatekeeper.daemon.supervisor.workers import WorkerId, Workers
from gatekeeper.daemon.supervisor.writable import WritableMounts
from gatekeeper.ipc.messages.commands import Cut, GetSandboxes, Listing, SandboxRow
from gatekeeper.ipc.messages.launch import Attach, Attached, Denial, Detach, Prepare, Provisions
from gatekeeper.ipc.messages.running import Exec, Stop
from gatekeeper.ipc.messages.supervisor import AddSandbox, Listeners, Mark, RemoveSandbox, Role
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy import mark_uses, marks
from gatekeeper.policy.alert import with_sudo
from gatekeeper.policy.model import Identity
from gatekeeper.policy.sandbox_policy import SandboxPolicy


@dataclass
class _Sandbox:
    """What the supervisor keeps for one sandbox."""

    entry: Entry
    namespace: Descriptor
    listeners: Listeners | None  # None until it is resumed, and once it has ended
    wired_for: SandboxPolicy
    authority: Authority
    proxy: int = 0
    writable: WritableMounts | None = None
    watcher: asyncio.Task[None] | None = None

    @property
    def worker_ids(self) -> list[WorkerId]:
        """Its workers. The proxy comes last, so that no traffic arrives before the others know the sandbox."""
        if self.listeners is None:
            return [WorkerId("control")]
        return [WorkerId("control"), WorkerId("broker", self.proxy), WorkerId("proxy", self.proxy)]


class _Survivor(NamedTuple):
    """A sandbox that outlived the last daemon, and waits for its network."""

    process: Descriptor | None
    settled: asyncio.Event


class Sandboxes:
    """The running sandboxes. Only `serve` has a registry in which they are saved."""

    def __init__(
        self,
        loaded: Callable[[], LoadedConfig],
        workers: Workers,
        record_writer: RecordWriter,
        saved: SandboxRegistry | None,
        permits: Permits,
        container_marks: ContainerMarks,
        proxies: int,
        pins: Pins,
    ) -> None:
        self._loaded = loaded
        self._workers = workers
        self._record_writer = record_writer
        self._registry = saved
        self._proxies = proxies
        self._pins = pins
        self._all: dict[str, _Sandbox] = {}
        self._arriving = Counter[str]()
        self._tickets = Tickets()
        self._permits = permits
        self._container_marks = container_marks
        self._tasks = Tasks(essential=True)
        self._unsaved: dict[str, Entry | None] = {}  # what the registry is yet to be told; None for an end
        self._ended_meanwhile: list[Entry] = []
        self._to_resume: dict[str, _Survivor] = {}
        self._is_closing = False
        self._can_record = True

    def __len__(self) -> int:
        return len(self._all)

    @property
    def waiting(self) -> int:
        """How many are yet to get their network back."""
        return len(self._to_resume)

    def first_id(self) -> str | None:
        return next(iter(self._all), None)

    def refuse_what_they_can_write(self, loaded: LoadedConfig) -> None:
        """Raise if a running sandbox could have changed a configuration, its secrets or its programs."""
        paths = [*loaded.files(), *loaded.secrets.hidden_paths(), *loaded.secrets.code_paths()]
        for sandbox in self._all.values():
            if sandbox.writable is not None:
                sandbox.writable.check(paths)

    def add_messages(self, worker: WorkerId) -> list[AddSandbox]:
        return [_add_message(sandbox, worker) for sandbox in self._all.values() if worker in sandbox.worker_ids]

    def authorities_in_use(self) -> dict[str, Authority]:
        """The CAs that a sandbox trusts, or that a ticket promises to a container which is yet to start."""
        promised = self._tickets.authorities()
        found = [each for each in self._loaded().authorities if each.id in promised]
        return {each.id: each for each in (*found, *(sandbox.authority for sandbox in self._all.values()))}

    async def prepare(self, message: Prepare) -> Provisions:
        loaded = self._loaded()
        mark_uses.check_known(loaded.policy, message.marks)
        provisions = loaded.provisions(
            SandboxPolicy(loaded.policy, launches.identify("", message.caller.user, message.claims))
        )
        ticket = (
            self._tickets.issue(message.caller, message.claims, provisions.authority) if message.for_ticket else None
        )
        return replace(provisions, ticket=ticket)

    async def attach(self, message: Attach) -> Attached:
        if self._is_closing:
            raise GatekeeperError("the daemon is stopping")
        caller, claims, authority = message.caller, message.claims, message.authority
        ticket, container, holder, permit = message.ticket, message.container, None, None
        if ticket is not None and container is not None and container.permit is not None:
            caller, claims = self._permits.redeem(ticket, container, caller, self._loaded().config)
        elif ticket is not None:
            caller, claims, authority, _ = self._tickets.redeem(ticket, caller)
        if ticket is not None and container is not None:
            holder = holder_of(ticket, container, caller.uid)
            permit = container.permit or self._permits.issue(holder, caller, claims)
            if container.permit is not None:
                claims = replace(claims, marks=marks.joined(claims.marks, self._container_marks.of(holder)))
        theirs = sum(sandbox.entry.sandbox.user == caller.user for sandbox in self._all.values())
        if theirs + self._arriving[caller.user] >= caller.max_sandboxes:
            raise GatekeeperError(f"{caller.user} already has the most sandboxes allowed: {caller.max_sandboxes}")
        self._arriving[caller.user] += 1
        try:
            identity = launches.identify(secrets.token_hex(8), caller.user, claims)
            await self._attach(message, identity, authority, holder)
            return Attached(identity.id, permit)
        finally:
            self._arriving -= {caller.user: 1}

    async def _attach(self, message: Attach, identity: Identity, authority: str | None, holder: str | None) -> None:
        loaded, launch, inode = self._loaded(), message.launch, os.fstat(message.namespace.fileno()).st_ino
        policy = SandboxPolicy(loaded.policy, identity)
        if any(other.entry.namespace == inode for other in self._all.values()):
            raise GatekeeperError("that namespace is attached already")
        if message.gateway is not None and self._registry is None:
            raise GatekeeperError("only `gatekeeper serve` takes a gateway")
        attachment = registry.choose(message)
        listeners, cookie = await registry.named(attachment).attach(message, policy)
        command = launches.recordable_command(launch.command, loaded.config)
        entry = Entry(
            sandbox=identity,
            boot=this_boot(),
            namespace=inode,
            cookie=cookie,
            authority=authority or loaded.authorities[0].id,
            created=time.time(),
            command=clipped(shlex.join(command), 200),
            path=message.path if message.caller.is_owner else None,
            is_foreign=message.is_foreign,
            first_record=self._record_writer.place(),
            attachment=attachment,
            pool=str(policy.pool),
            gateway=message.gateway,
            container=holder,
            max_spend=message.max_spend,
        )
        mode = "observe" if loaded.policy.announcement() else "enforce"
        fields = asdict(launch) | {"command": command, "mode": mode, "attached": message.is_foreign}
        del fields["writable"]
        if message.max_spend is not None:
            fields["max_spend"] = float(message.max_spend)
        if message.gateway is not None:
            fields["inbound"] = message.gateway.inbound
        try:
            await self._record_writer.until_free()
            self._begin(entry, message.process, fields)
        except BaseException:
            await self._release(entry, message.namespace)
            raise
        # Another user's word could block every reload. Their sandbox can write only what they can.
        writable = WritableMounts(identity.id, launch.writable, loaded.files()) if message.caller.is_owner else None
        sandbox = _Sandbox(entry, message.namespace, None, policy, self._authority_of(entry), writable=writable)
        await self._admit(sandbox, message.process, listeners, is_new=True)

    def _begin(self, entry: Entry, process: Descriptor | None, fields: dict[str, object]) -> None:
        """Records a sandbox's start, and saves its entry."""
        if process is not None:
            note_process(entry, process)
        Recorder(self._record_writer, entry.sandbox).event("start", **fields)
        try:
            if self._registry is not None:
                self._registry.save(entry)
        except GatekeeperError:
            self._ended(entry.sandbox, None)
            raise

    def find_survivors(self) -> None:
        """Takes over the sandboxes that outlived the last daemon. Only control knows of each until it is resumed."""
        loaded, processes = self._loaded(), cache(processes_by_namespace)
        for entry in self._registry.entries() if self._registry else ():
            if (found := locate(entry, processes)) is None:
                self._ended_meanwhile.append(entry)
                continue
            namespace, process = found
            self._to_resume[entry.sandbox.id] = _Survivor(process, asyncio.Event())
            entry.pool = entry.pool_under(loaded.config.dns.pool)
            policy, proxy = SandboxPolicy(loaded.policy, entry.sandbox, pool=entry.pool), len(self) % self._proxies
            self._all[entry.sandbox.id] = _Sandbox(entry, namespace, None, policy, self._authority_of(entry), proxy)

    async def resume(self, free_by: float) -> None:
        """Gives the survivors their network back, each as soon as it can. No reload may be under way."""
        await asyncio.gather(*(self._resume(self._all[name], free_by) for name in self._to_resume))
        await asyncio.gather(*map(self._clear_up, self._ended_meanwhile))
        self._ended_meanwhile.clear()
        if self._registry is not None:
            self._sweep_pins(self._registry)
            self._tasks.start(self._keep_sweeping(self._registry))

    async def _resume(self, sandbox: _Sandbox, free_by: float) -> None:
        entry, name = sandbox.entry, sandbox.entry.sandbox.id
        try:
            attachment = registry.named(entry.attachment)
            listeners = await attachment.resume(entry, sandbox.namespace, sandbox.wired_for, free_by)
        except GatekeeperError as error:
            say(f"sandbox {name} stays without a network: {error}")
            await self._remove(name, ("control",))
        else:
            if listeners is None:
                await self._remove(name, ("control",))
                await self._clear_up(entry)
            else:
                self._record(entry.sandbox, "resume")
                await self._admit(sandbox, self._to_resume[name].process, listeners, is_new=False)
        self._to_resume.pop(name).settled.set()

    async def _clear_up(self, entry: Entry) -> None:
        """After a sandbox that ended while there was no daemon."""
        await self._release(entry, None)
        self._ended(entry.sandbox, None)

    async def detach(self, message: Detach) -> None:
        if survivor := self._to_resume.get(message.sandbox):
            await survivor.settled.wait()
        if sandbox := await self._remove(message.sandbox, ("proxy", "broker", "control")):
            actor = _actor(message) if message.exit_status is None else {}  # with a status, it ended by itself
            await self._release(sandbox.entry, sandbox.namespace)
            self._ended(sandbox.entry.sandbox, message.exit_status, **actor)

    async def record_exec(self, message: Exec) -> None:
        """Raises if the record cannot be written, so that the command does not run."""
        command = launches.recordable_command(message.command, self._loaded().config)
        await self._record_writer.until_free()
        identity = self._running(message.sandbox).entry.sandbox
        Recorder(self._record_writer, identity).event("exec", command=command, **_actor(message))

    async def record_stop(self, message: Stop) -> None:
        self._record(self._running(message.sandbox).entry.sandbox, "stop", **_actor(message))
        self._tell_launcher(message.sandbox, "stop", f"stopped by {with_sudo(message.by or '', message.sudo_user)}")

    def _running(self, sandbox_id: str) -> _Sandbox:
        if sandbox_id not in self._all:
            raise GatekeeperError("the sandbox has ended")
        return self._all[sandbox_id]

    def _tell_launcher(self, sandbox_id: str, kind: str, what: str) -> None:
        """Tells a `run` what became of its sandbox. As a Denial of low severity, it is kept from the sandbox."""
        for control in self._workers.ready([WorkerId("control")]).values():
            control.channel.notify(Denial(sandbox_id, "", kind, "", None, "deny", None, what, severity="low"))

    async def cut(self, message: Cut) -> None:
        sandbox = self._running(message.sandbox)
        entry, unsaved = sandbox.entry, None
        if entry.cut != message.is_cut:
            entry.cut = message.is_cut
            if message.is_cut:
                self._record_writer.counts["violations", "critical"] += 1
                refusal = {"decision": "deny", "host": "", "port": None, "reason": message.reason}
                self._record(entry.sandbox, "cut", **refusal, **_actor(message), severity="critical")
            else:
                self._record(entry.sandbox, "restore", note=message.reason, **_actor(message))
            unsaved = self._save(message.sandbox, entry)
            if entry.container is not None:
                unsaved = self._permits.note_cut(entry.container, is_cut=entry.cut) or unsaved
            self._tell_launcher(message.sandbox, "cut" if message.is_cut else "restore", message.reason)
        await self._set_inbound(sandbox)
        await self._announce_cut(sandbox)  # without waiting for a reload, an attach or a worker's start
        async with self._workers.lock:  # and again, for a worker that was only just learning of the sandbox
            await self._announce_cut(sandbox)
        if unsaved is not None:
            raise GatekeeperError(f"done, but a restart of the daemon would undo it until it can be saved: {unsaved}")

    async def _announce_cut(self, sandbox: _Sandbox) -> None:
        async def announce(process: WorkerProcess) -> None:
            await process.tell(Cut(sandbox.entry.sandbox.id, sandbox.entry.cut, ""))

        await asyncio.gather(*map(announce, self._workers.ready(sandbox.worker_ids).values()))

    async def mark(self, message: Mark) -> None:
        """Returns once the marks are saved and hold in every worker. Raises if a restart could lose them."""
        async with self._workers.lock:  # so a worker is either told here, or starts with them
            sandbox = self._running(message.sandbox)
            entry = sandbox.entry
            added = tuple(mark for mark in marks.joined(message.marks) if mark not in entry.sandbox.marks)
            entry.sandbox = replace(entry.sandbox, marks=marks.for_one_sandbox(entry.sandbox.marks, added))
            unsaved = self._save(message.sandbox, entry)
            if added:
                self._record(entry.sandbox, "mark", added=added, host=message.host, about=message.record)
                self._tell_launcher(message.sandbox, "mark", f"marked {marks.quoted(added)} on reaching {message.host}")
                # Control is first, so that no approval that the marks outdate is spent by a worker that knows of them.
                for process in self._workers.ready(sandbox.worker_ids).values():
                    await process.tell(replace(message, marks=added))
                    if process.channel.closed.is_set():
                        process.kill()
            if unsaved is not None:
                raise GatekeeperError(f"the sandbox's mark cannot be saved: {unsaved}")
            if entry.container is not None:
                self._container_marks.save(entry.container, entry.sandbox.marks)

    async def describe(self, _: GetSandboxes) -> Listing:
        rows = [
            SandboxRow(
                entry.sandbox,
                entry.created,
                entry.command,
                entry.pid,
                entry.is_foreign,
                entry.cut,
                entry.gateway.path if entry.gateway else None,
            )
            for entry in (sandbox.entry for sandbox in self._all.values())
        ]
        return Listing.of(rows)

    async def rewire_all(self) -> None:
        """Brings each sandbox's attachment in line with a reloaded policy."""
        for sandbox in list(self._all.values()):
            if sandbox.entry.sandbox.id in self._all:  # or its namespace may be another sandbox's by now
                await self._rewire(sandbox)

    def save_all(self) -> None:
        for sandbox_id, sandbox in self._all.items():
            self._save(sandbox_id, sandbox.entry)

    def set_can_record(self, can_record: bool) -> None:
        """The kernel lets an inbound connection in before it is recorded, so the ports close while records fail."""
        if can_record != self._can_record:
            self._can_record = can_record
            for sandbox in self._all.values():
                self._tasks.start(self._set_inbound(sandbox))

    async def close(self, drain: float) -> None:
        """Releases every sandbox as the daemon stops. Under `serve`, its names and approvals stay for the next one."""
        self._is_closing = True
        if self._registry is None:
            await asyncio.gather(*(self.detach(Detach(sandbox)) for sandbox in list(self._all)))
        else:
            await asyncio.gather(*(self._remove(sandbox, ("proxy", "broker"), drain) for sandbox in list(self._all)))
        await self._tasks.stop()

    def _authority_of(self, entry: Entry) -> Authority:
        known = self._loaded().authorities
        return next((each for each in known if each.id == entry.authority), known[0])

    async def _admit(
        self, sandbox: _Sandbox, process: Descriptor | None, listeners: Listeners, *, is_new: bool
    ) -> None:
        entry = sandbox.entry
        async with self._workers.lock:
            if is_new:
                load = Counter(other.proxy for other in self._all.values())
                sandbox.proxy = min(range(self._proxies), key=load.__getitem__)
            sandbox.listeners = listeners
            sandbox.watcher = self._tasks.start(self._release_when_gone(entry, process))
            self._all[entry.sandbox.id] = sandbox
            for worker, running in self._workers.ready(sandbox.worker_ids).items():
                if is_new or worker.role != "control":
                    await running.tell(_add_message(sandbox, worker, is_new=is_new))
        if sandbox.wired_for.compiled is not self._loaded().policy:
            await self._rewire(sandbox)
        await self._set_inbound(sandbox)

    async def _set_inbound(self, sandbox: _Sandbox) -> None:
        entry = sandbox.entry
        is_open = entry.sandbox.id in self._all and self._can_record and not entry.cut
        try:
            await registry.named(entry.attachment).set_inbound(entry, is_open=is_open)
        except (GatekeeperError, OSError) as error:
            say(f"the inbound ports of sandbox {entry.sandbox.id} stay closed: {error}")

    async def _release(self, entry: Entry, namespace: Descriptor | None) -> None:
        try:
            await registry.named(entry.attachment).release(entry, namespace)
        except (GatekeeperError, OSError) as error:
            say(f"the network of sandbox {entry.sandbox.id} is closed, but was not taken down: {error}")
        if entry.gateway is not None:
            self._pins.remove(Path(entry.gateway.path))

    def _sweep_pins(self, saved: SandboxRegistry) -> None:
        """Removes the gateways that a crash of `attach` or of the daemon left with no sandbox."""
        if self._pins.present():
            self._pins.sweep([Path(entry.gateway.path) for entry in saved.entries() if entry.gateway])

    async def _keep_sweeping(self, saved: SandboxRegistry) -> None:
        while True:
            await asyncio.sleep(2 * limits.CALL_SECONDS)
            self._sweep_pins(saved)

    async def _rewire(self, sandbox: _Sandbox) -> None:
        policy = SandboxPolicy(self._loaded().policy, sandbox.entry.sandbox, pool=sandbox.entry.pool)
        try:
            await registry.named(sandbox.entry.attachment).update(sandbox.namespace, sandbox.wired_for, policy)
            sandbox.wired_for = policy
        except (GatekeeperError, OSError) as error:  # the proxy still refuses what is no longer allowed
            say(f"sandbox {sandbox.entry.sandbox.id} keeps its old ruleset: {error}")

    async def _release_when_gone(self, entry: Entry, process: Descriptor | None) -> None:
        await registry.named(entry.attachment).until_gone(entry, process)
        self._tasks.start(self.detach(Detach(entry.sandbox.id)))

    async def _remove(self, sandbox_id: str, roles: tuple[Role, ...], drain: float = 0) -> _Sandbox | None:
        async with self._workers.lock:
            sandbox = self._all.pop(sandbox_id, None)
            if sandbox is None:
                return None
            informed = self._workers.ready([worker for worker in reversed(sandbox.worker_ids) if worker.role in roles])
        if sandbox.watcher is not None:
            sandbox.watcher.cancel()
        await self._set_inbound(sandbox)
        sandbox.listeners = None  # so that new connections are refused once the proxy has closed its copies
        for process in informed.values():
            await process.tell(RemoveSandbox(sandbox_id, drain), limits.CALL_SECONDS + drain)
        return sandbox

    def _save(self, sandbox_id: str, entry: Entry | None) -> GatekeeperError | None:
        """Change an entry of the registry, or remove it. If that fails, it is tried again until it works."""
        is_retrying, self._unsaved[sandbox_id] = sandbox_id in self._unsaved, entry
        try:
            self._write_entry(sandbox_id)
        except GatekeeperError as error:
            if not is_retrying:
                self._tasks.start(retry("saving a sandbox's state", partial(self._save_again, sandbox_id)))
            return error
        return None

    async def _save_again(self, sandbox_id: str) -> None:
        if sandbox_id in self._unsaved:
            self._write_entry(sandbox_id)

    def _write_entry(self, sandbox_id: str) -> None:
        if self._registry is not None:
            if (entry := self._unsaved[sandbox_id]) is None:
                self._registry.remove(sandbox_id)
            else:
                self._registry.update(entry)
        del self._unsaved[sandbox_id]

    def _ended(self, sandbox: Identity, exit_status: int | None, **actor: str) -> None:
        self._record(sandbox, "end", exit_status=exit_status, **actor)
        self._save(sandbox.id, None)

    def _record(self, sandbox: Identity, kind: str, **fields: object) -> None:
        try:
            Recorder(self._record_writer, sandbox).event(kind, **fields)
        except RecordNotWritten as error:
            say(str(error))


def _actor(message: Cut | Detach | Exec | Stop) -> dict[str, str]:
    """The fields that say who asked for it. A record's `sudo_user` is whoever launched the sandbox."""
    return {name: value for name, value in (("by", message.by), ("by_sudo_user", message.sudo_user)) if value}


def _add_message(sandbox: _Sandbox, worker: WorkerId, *, is_new: bool = False) -> AddSandbox:
    return AddSandbox(
        sandbox.entry.sandbox,
        sandbox.proxy,
        sandbox.entry.cut,
        sandbox.authority.id,
        sandbox.entry.first_record,
        sandbox.listeners.copy() if worker.role == "proxy" and sandbox.listeners else None,
        sandbox.authority.key.copy() if worker.role == "broker" else None,
        is_new,
        sandbox.entry.pool,
        sandbox.entry.gateway.search if sandbox.entry.gateway else (),
        max_spend=sandbox.entry.max_spend,
    )
