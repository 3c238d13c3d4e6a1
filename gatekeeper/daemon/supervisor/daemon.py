"""The supervisor's main loop. `Supervisor.handlers` lists everything that a worker can ask of root."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from gatekeeper import __version__
from gatekeeper.attach import lingering
from gatekeeper.attach.gateway.pins import Pins
from gatekeeper.audit.compressing import keep_compressed
from gatekeeper.audit.cursors import Cursors
from gatekeeper.audit.files import RecordFiles
from gatekeeper.audit.outage import ReportingWriter
from gatekeeper.audit.signing import Checkpoints
from gatekeeper.config.state_dir import StateDir, new_daemon_id
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.tasks import RETRY_SECONDS, Job, Tasks, health
from gatekeeper.daemon.supervisor import authorities, launches, storage, systemd
from gatekeeper.daemon.supervisor.container_marks import ContainerMarks
from gatekeeper.daemon.supervisor.loaded_config import LoadedConfig, Source, page_address
from gatekeeper.daemon.supervisor.permits import Permits
from gatekeeper.daemon.supervisor.process import prepare_to_supervise, say
from gatekeeper.daemon.supervisor.registry import SandboxRegistry
from gatekeeper.daemon.supervisor.reloading import ReloadBarrier
from gatekeeper.daemon.supervisor.sandboxes import Sandboxes
from gatekeeper.daemon.supervisor.secrets import BROKER_SECTIONS, CHAT_SECTIONS, EXPORT_SECTIONS
from gatekeeper.daemon.supervisor.spawning import Forker
from gatekeeper.daemon.supervisor.token_files import TokenFileStore
from gatekeeper.daemon.supervisor.upkeep import StateLost, Upkeep
from gatekeeper.daemon.supervisor.workers import WorkerId, Workers
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages import supervisor as messages
from gatekeeper.ipc.messages.commands import Cut, GetSandboxes, GetStatus, Process, Reload, Reloaded, ReloadKeys, Status
from gatekeeper.ipc.messages.export import OpenUnsent, Unsent
from gatekeeper.ipc.messages.launch import Attach, Detach, Prepare, Redact, Redacted, RedactFor, recorded_command
from gatekeeper.ipc.messages.running import Exec, Stop
from gatekeeper.ipc.wire import CallFailed, Message
from gatekeeper.linux import namespaces, nftables, syscalls
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.schema import Config

_CHAT, _CONTROL, _EXPORT = WorkerId("chat"), WorkerId("control"), WorkerId("export")
_MONITOR_SECONDS = 1.0
_HEALTH_CHECK_SECONDS = 5.0
_LOCK_SECONDS = 0.1  # between looks at the records' lock, while another process has it
_PROBLEMS = 200  # of all the workers together, so that the status fits in one message


def run_daemon(
    config: Config,
    source: Source,
    state: StateDir,
    on_ready: Callable[[Path], None],
    lifeline: int | None = None,
    node: str | None = None,
    forker: Forker | None = None,
) -> None:
    """Serve until a signal. A daemon with a lifeline is private, and ends when that descriptor closes.

    `node` is the host's name in the records, if that is not this system's. The first workers come from `forker`.
    """
    namespaces.require_privilege()
    nftables.library()
    prepare_to_supervise()
    try:
        supervisor = Supervisor(config, source, state, node or socket.gethostname(), private=lifeline is not None)
    except OSError as error:
        raise state.unusable(error) from None
    asyncio.run(supervisor.run(on_ready, lifeline, forker))


class Supervisor:
    """The privileged process: it starts the workers, answers their calls, reloads, and stops them."""

    def __init__(self, config: Config, source: Source, state: StateDir, node: str, *, private: bool) -> None:
        self._id = new_daemon_id(private=private)
        self._is_private = private
        self._state = state
        self._stop, self._stop_now = asyncio.Event(), asyncio.Event()
        self._fatal: GatekeeperError | None = None
        self._tasks = Tasks(essential=True)
        self._reloads = Tasks()
        self._disk = Job("the disk")
        self._outage_over = 0.0  # unless a writer says again that it cannot write its records
        self._barrier = ReloadBarrier()
        self._reloading = asyncio.Lock()
        self._reload_problem: str | None = None

        storage.prepare(state)
        self._lock = None if private else storage.lock_for_serving(state)
        self._free_by = 0 if private else lingering.gone_by(state)
        self._loaded = LoadedConfig(config, source, state)
        self._web = storage.listen_on(config.web.listen, "web.listen", self._free_by) if config.web else None
        wants_metrics = None if private else config.daemon.metrics
        self._metrics = storage.listen_on(wants_metrics, "daemon.metrics", self._free_by) if wants_metrics else None
        self._record_files = RecordFiles(state, self._id)
        self._checkpoints = Checkpoints(state, self._record_files, node)
        self._record_files.holds.append(self._checkpoints.is_unsigned)
        self._cursors = Cursors(state)
        self._record_writer = ReportingWriter(
            self._record_files.writer_handle(),
            partial(self._record_files.open_files, readable=True),
            node,
            self._loaded.policy.digest,
            self._records_failed,
            self._unrecorded,
        )
        self._socket = state.socket_of(self._id)
        self._listener = storage.listen(self._socket)
        self._upkeep = Upkeep(state, self._record_files, self._mended)
        for path in [self._socket] if private else [self._socket, state.serve_lock]:
            self._upkeep.note(path)
        if not private:  # now, so that a launcher waits for the workers and is not turned away
            storage.admit_others(state, is_open=bool(config.launchers))

        self._proxies = 1 if private else config.daemon.proxies or max(1, min(4, len(os.sched_getaffinity(0)) // 2))
        self._token_files = TokenFileStore(state, self._proxies)
        self._workers = Workers(self, self._give_up)
        registry = None if private else SandboxRegistry(state.sandboxes)
        self._sandboxes = Sandboxes(
            lambda: self._loaded,
            self._workers,
            self._record_writer,
            registry,
            Permits(state),
            ContainerMarks(state),
            self._proxies,
            Pins(state.gateways),
        )

    def handlers(self, worker: WorkerId) -> Handlers:
        writers: Handlers = {
            messages.OpenRecords: partial(self._open_records, worker),
            messages.Arrived: partial(self._barrier.arrived, worker),
            messages.RecordsFailed: self._pass_on_failure,
        }
        table: dict[messages.Role, Handlers] = {
            "proxy": writers,
            "broker": {
                **writers,
                messages.OpenSecret: partial(self._open_secret, BROKER_SECTIONS),
                messages.OpenTokenFile: self._token_files.open,
                messages.SyncTokenFile: self._token_files.sync,
            },
            "chat": {
                messages.OpenSecret: partial(self._open_secret, CHAT_SECTIONS),
                messages.OpenSyslog: self._open_syslog,
            },
            "export": {
                messages.OpenSecret: partial(self._open_secret, EXPORT_SECTIONS),
                OpenUnsent: self._open_unsent,
            },
            "control": {
                **writers,
                Prepare: self._sandboxes.prepare,
                Redact: self._redact,
                Attach: self._sandboxes.attach,
                Detach: self._sandboxes.detach,
                Cut: self._sandboxes.cut,
                messages.Mark: self._sandboxes.mark,
                Exec: self._sandboxes.record_exec,
                Stop: self._sandboxes.record_stop,
                GetSandboxes: self._sandboxes.describe,
                GetStatus: self._status,
                Reload: self._reload,
                ReloadKeys: self._open_grant_key,
                messages.OpenSecret: partial(self._open_secret, ("upstream",)),
            },
        }
        return table[worker.role]

    def arguments(self, worker: WorkerId) -> list[str]:
        return [str(self._state.database.parent)] if worker == _CONTROL else []

    def setup_messages(self, worker: WorkerId, blocking: Descriptor) -> list[Message]:
        listener = {_CONTROL: self._listener, _CHAT: self._web}.get(worker)
        setup = messages.Setup(
            self._id,
            self._record_writer.node,
            self._loaded.config_files(),
            blocking,
            writer_handle=None if worker in (_CHAT, _EXPORT) else self._record_files.writer_handle(),
            key=self._loaded.authorities[0].key.copy() if worker.role == "broker" else None,
            listener=listener and listener.copy(),
            metrics=self._metrics.copy() if worker == _CONTROL and self._metrics else None,
            owner=os.geteuid(),
        )
        return [setup, *self._sandboxes.add_messages(worker)]

    def begin_message(self, worker: WorkerId) -> Message | None:
        if worker != _CONTROL:
            return None
        as_of, running = time.time(), storage.running_private_daemons(self._state)
        return messages.Begin([daemon for daemon in running if daemon != self._id], as_of)

    async def run(self, on_ready: Callable[[Path], None], lifeline: int | None, forker: Forker | None) -> None:
        loop = asyncio.get_running_loop()
        health.watch(lambda: self._give_up(GatekeeperError(f"stopped, because {health.fatal}")))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, lambda: (self._stop_now if self._stop.is_set() else self._stop).set())
        if lifeline is not None:
            loop.add_reader(lifeline, self._stop.set)
        try:
            await self._start(forker)
            on_ready(self._socket)
            await self._stop.wait()
        finally:
            if lifeline is not None:
                loop.remove_reader(lifeline)
            self._socket.unlink(missing_ok=True)
            await self._tasks.stop()
            await self._reloads.stop()
            await self._workers.stop_replacing()
            shutdown = asyncio.create_task(self._shut_down())
            await asyncio.wait(
                [shutdown, asyncio.create_task(self._stop_now.wait())], return_when=asyncio.FIRST_COMPLETED
            )
            await self._workers.stop()
        if self._fatal is not None:
            raise self._fatal

    async def _start(self, forker: Forker | None) -> None:
        def take_over() -> None:
            self._sandboxes.find_survivors()
            self._publish()

        worker_ids = [_CONTROL, *self._all_of("broker"), *self._all_of("proxy")]
        async with self._reloading:
            async with self._workers.lock:
                await self._workers.start([*_optional_workers(self._loaded), *worker_ids], forker, take_over)
            self._tasks.start(self._monitor())
            self._tasks.start(self._checkpoints.run(self._record_writer))
            if not self._is_private:
                loop = asyncio.get_running_loop()
                loop.add_signal_handler(signal.SIGHUP, lambda: self._reloads.start(self._on_sighup()))
            await self._sandboxes.resume(self._free_by)
        self._tasks.start(keep_compressed(self._state, lambda: self._loaded.config.records.compress))
        if not self._is_private:
            authorities.forget_unused(self._state, self._sandboxes.authorities_in_use())
            if warning := self._loaded.policy.announcement():
                say(warning)
        self._tell_systemd("READY=1")

    def _all_of(self, role: messages.Role) -> list[WorkerId]:
        return [WorkerId(role, number) for number in range(self._proxies)]

    async def _shut_down(self) -> None:
        self._tell_systemd("STOPPING=1")
        await self._sandboxes.close(self._loaded.config.daemon.drain)
        with suppress(OSError, GatekeeperError):
            self._upkeep.check_essentials()
            self._record_files.open_files()  # which saves a file that has just been deleted
            self._report_damage()
        if failure := self._record_writer.catch_up():
            say(failure)
        await self._checkpoints.finish()
        await asyncio.gather(
            *(
                each.tell(messages.Finish())
                for each in self._workers.ready([_CONTROL, _EXPORT, *self._all_of("broker")]).values()
            )
        )

    def _tell_systemd(self, *lines: str) -> None:
        if not self._is_private:  # a run may have inherited the socket of another service
            systemd.notify(*lines)

    def _give_up(self, error: GatekeeperError) -> None:
        self._fatal = error
        self._stop.set()

    async def _monitor(self) -> None:
        watchdog = None if self._is_private else systemd.watchdog_seconds()
        checked, job = time.monotonic(), Job("keeping the state directory")
        while True:
            pause = min(_MONITOR_SECONDS, watchdog or _MONITOR_SECONDS)
            try:
                self._upkeep.check_essentials()
                if self._upkeep.check_lock(self._workers):
                    self._tend_records()
                else:
                    pause = _LOCK_SECONDS
                await self._put_back()
                job.succeeded()
            except StateLost as error:
                return self._give_up(error)
            except (OSError, GatekeeperError) as error:
                if job.failed(str(error)):
                    say(f"cannot keep the state directory: {error}")
            self._report_damage()
            if watchdog:
                systemd.notify("WATCHDOG=1")
            if time.monotonic() - checked >= _HEALTH_CHECK_SECONDS:
                checked = time.monotonic()
                self._check_disk()
                self._tasks.start(self._workers.replace_faulty())
            await asyncio.sleep(pause)

    def _tend_records(self) -> None:
        with suppress(OSError):  # on a full disk, pruning must still have its turn; `check_files` names the cause
            self._upkeep.put_back()
        self._cursors.keep([spec.identity for spec in self._loaded.config.export])
        self._record_files.tend(self._loaded.config.records, self._record_writer)
        if self._record_writer.has_missing() and time.monotonic() >= self._outage_over:
            self._record_writer.catch_up()  # the process that counted them may have died

    async def _put_back(self) -> None:
        """Makes again what another program has deleted from the state directory."""
        state, upkeep = self._state, self._upkeep
        if upkeep.is_lost(state.sandboxes):
            upkeep.note(state.sandboxes)
            self._sandboxes.save_all()
        if upkeep.is_lost(state.serve_lock):
            self._lock = storage.lock_for_serving(state)
            upkeep.note(state.serve_lock)
            self._mended("serve.lock was deleted, and has been made again")
        if (control := self._workers.ready([_CONTROL]).get(_CONTROL)) is None:
            return
        if upkeep.is_lost(state.database.parent):
            copy = await control.channel.call(messages.CopyDatabase(), messages.SecretFile, _HEALTH_CHECK_SECONDS)
            storage.restore_database(state, copy.file.read_all())
            upkeep.note(state.database.parent)
            self._mended("db/ was deleted or replaced, and is in use again")
            self._workers.replace(_CONTROL, "the database has a new folder")
        elif upkeep.is_lost(self._socket) and not self._socket.exists():
            self._listener = storage.listen(self._socket)
            upkeep.note(self._socket)
            self._publish()
            self._workers.replace(_CONTROL, f"{self._socket.name} was deleted")

    def _report_damage(self) -> None:
        while self._record_files.damage:
            what, missing = self._record_files.damage.pop(0)
            self._mended(what)
            if missing:
                self._record_writer.lost(missing, what)

    def _mended(self, what: str) -> None:
        health.mended("the state directory", what)
        self._notify_control(messages.RecordsFailed(what[: messages.PROBLEM_CHARACTERS]))

    def _check_disk(self) -> None:
        """Reports a disk that is filling, full or read-only, so that it is known before a request fails on it."""
        self._upkeep.check_files()
        was_low, has_room = self._upkeep.disk_warning, self._upkeep.check_room()
        if (warning := self._upkeep.disk_warning) and not was_low and not self._is_private:
            say(warning)
        if has_room:
            self._disk.succeeded()
            self._sandboxes.set_can_record(time.monotonic() >= self._outage_over)
        else:
            self._disk.failed(cause := f"there is no room left under {self._state.path}")
            self._records_failed(cause)

    def _records_failed(self, cause: str) -> None:
        self._note_outage()
        self._notify_control(messages.RecordsFailed(cause[: messages.PROBLEM_CHARACTERS]))

    def _note_outage(self) -> None:
        self._outage_over = time.monotonic() + 2 * RETRY_SECONDS
        self._sandboxes.set_can_record(False)

    def _unrecorded(self, alert: Alert) -> None:
        self._notify_control(messages.Unrecorded(alert.sandbox, alert))

    async def _pass_on_failure(self, message: messages.RecordsFailed) -> None:
        self._note_outage()
        self._notify_control(message)

    def _notify_control(self, message: Message) -> None:
        for control in self._workers.ready([_CONTROL]).values():
            control.channel.notify(message)

    async def _on_sighup(self) -> None:
        await asyncio.shield(self._reload(Reload("SIGHUP")))  # half of one would leave the workers stopped

    async def _reload(self, message: Reload) -> Reloaded:
        if message.flags and not self._is_private:
            cause = (
                f"--{message.flags[0][0]} is for a private run. The rules of `serve` are in {self._loaded.source.file}."
            )
            return Reloaded(self._loaded.policy.digest, False, cause)
        async with self._reloading:
            before = self._loaded
            self._tell_systemd("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                loaded = await before.next(message.flags)
                self._sandboxes.refuse_what_they_can_write(loaded)
                await self._change_to(loaded)
                self._reload_problem = None
            except (GatekeeperError, OSError) as error:
                self._reload_problem = str(error)
            if not self._stop.is_set():
                self._tell_systemd("READY=1")
            self._record_reload(message, before)
            policy, is_loaded = self._loaded.policy, self._loaded is not before
            note = self._reload_problem or policy.announcement()
        if not self._is_private:  # or it would write over the screen of its run's command
            say(f"reloaded: policy {policy.digest}" if is_loaded else "not reloaded; the old policy stays in force:")
            for line in note.split("\n") if note else ():
                say(line)
        return Reloaded(policy.digest, is_loaded, note)

    async def _change_to(self, loaded: LoadedConfig) -> None:
        old, new, web = self._loaded.config, loaded.config, self._web
        if (old.web and old.web.listen) != (new.web and new.web.listen):
            web = storage.listen_on(new.web.listen, "web.listen") if new.web else None
        before, after = _optional_workers(self._loaded), _optional_workers(loaded)
        changed = [worker for worker in (_CHAT, _EXPORT) if before.get(worker) != after.get(worker)]

        def switch() -> None:
            if self._loaded.config.credential_settings != new.credential_settings:
                self._token_files.forget_shared()
            self._loaded, self._web, self._record_writer.policy = loaded, web, loaded.policy.digest
            for worker in changed:  # or it could pair a channel or a destination with another's secret
                self._workers.remove(worker)

        try:
            async with self._workers.lock:
                if self._stop.is_set():
                    raise GatekeeperError("the daemon is stopping")
                enforcers = self._workers.ready([worker for worker in self._workers.worker_ids if worker not in before])
                await self._barrier.switch_all(enforcers, loaded, switch)
                await self._workers.start([worker for worker in changed if worker in after])
        finally:
            if self._loaded is loaded:  # even if chat did not start
                await self._sandboxes.rewire_all()
                self._publish()

    def _record_reload(self, message: Reload, before: LoadedConfig) -> None:
        outcome = "refused" if self._loaded is before else "loaded"
        fields: dict[str, object] = {"sandbox": self._sandboxes.first_id()} if self._is_private else {}
        fields |= {"kind": "reload", "by": message.by, "state": outcome, "previous": before.policy.digest}
        if message.sudo_user:
            fields["sudo_user"] = message.sudo_user
        if message.flags:
            fields["flags"] = recorded_command([f"--{name} {value}" for name, value in message.flags])
        try:
            self._record_writer.append(
                self._record_writer.new_record()
                | {"node": self._record_writer.node, **fields, "policy": self._record_writer.policy}
            )
        except GatekeeperError as error:
            say(str(error))

    def _publish(self) -> None:
        loaded = self._loaded
        current = loaded.authorities[0]
        # An attached sandbox may read the bundle at any time, and keeps the CA that it began with.
        older = [each.certificates for each in self._sandboxes.authorities_in_use().values() if each.id != current.id]
        try:
            authorities.publish(self._state, current, None if self._is_private else "".join([loaded.trusted, *older]))
            if not self._is_private:
                storage.admit_others(self._state, is_open=bool(loaded.config.launchers))
        except OSError as error:
            raise self._state.unusable(error) from None

    async def _redact(self, message: Redact) -> Redacted:
        """Passes a launcher's file to a broker, which replaces the secrets in it."""
        sandbox = launches.identify("", message.caller.user, message.claims)
        async with self._workers.lock:  # a broker that is being replaced is ready once this is free
            broker = next(iter(self._workers.ready(self._all_of("broker")).values()), None)
        if broker is None:
            raise CallFailed("gatekeeper's broker process is not running")
        output = Descriptor(syscalls.sealable_memfd(b"gatekeeper"))
        request = RedactFor(sandbox, message.file, output, message.caller.is_owner)
        return await broker.channel.call(request, Redacted)

    async def _open_secret(self, sections: tuple[str, ...], message: messages.OpenSecret) -> messages.SecretFile:
        return await self._loaded.secrets.open(sections, message)

    async def _open_syslog(self, message: messages.OpenSyslog) -> messages.SecretFile:
        return messages.SecretFile(self._loaded.secrets.open_syslog(message.channel))

    async def _open_records(self, worker: WorkerId, _: messages.OpenRecords) -> messages.OpenedRecords:
        await self._record_writer.until_free()
        try:
            return self._record_files.open_files(readable=worker == _CONTROL)
        except OSError as error:
            raise self._state.unusable(error) from None

    async def _open_unsent(self, message: OpenUnsent) -> Unsent:
        if all(spec.identity != message.destination for spec in self._loaded.config.export):
            raise CallFailed("the destination is not configured")
        try:
            return self._cursors.advance(message.destination, message.sent, message.origins)
        except OSError as error:
            raise self._state.unusable(error) from None

    async def _open_grant_key(self, _: ReloadKeys) -> messages.SecretFile:
        try:
            return messages.SecretFile(Descriptor(os.open(self._state.grant_key, os.O_RDONLY)))
        except OSError as error:
            raise self._state.unusable(error) from None

    async def _status(self, _: GetStatus) -> Status:
        answers = await self._workers.survey()
        failures = health.errors + self._workers.breakdowns
        own = [
            *self._record_writer.counts.items(),
            (("restarts",), self._workers.restarts),
            (("task_failures",), failures),
        ]
        waiting = self._sandboxes.waiting
        resuming = [f"it is giving sandboxes their network back, and has {waiting} to go"] if waiting else []
        problems = [
            text[: messages.PROBLEM_CHARACTERS] for text in [*resuming, *health.problems()][: messages.PROBLEMS]
        ]
        processes = [Process("supervisor", os.getpid(), own, problems, disk_warning=self._upkeep.disk_warning)]
        for worker, (pid, pong) in answers.items():
            page = page_address(self._loaded.config) if worker == _CHAT else None
            problems = (pong.problems + self._workers.recent_faults(worker))[: max(1, _PROBLEMS // len(answers))]
            replicas = dict(pong.counts).get(("hub_replicas",))
            processes.append(Process(worker.role, pid, pong.counts, problems, page, replicas, pong.exports))
        is_healthy = not any(process.problems for process in processes)
        return Status(
            ready=is_healthy and not self._stop.is_set(),
            daemon=self._id,
            version=__version__,
            node=self._record_writer.node,
            policy=self._loaded.policy.digest,
            sandboxes=len(self._sandboxes),
            processes=processes,
            warning=self._loaded.policy.announcement(),
            reload_problem=self._reload_problem,
        )


def _optional_workers(loaded: LoadedConfig) -> dict[WorkerId, tuple[object, ...]]:
    """The workers that only some configurations have, each with the settings whose change replaces it."""
    config = loaded.config
    exporting = (config.export, config.upstream, loaded.trusted) if config.export else ()
    return {worker: used for worker, used in ((_CHAT, _chat_settings(config)), (_EXPORT, exporting)) if used}


def _chat_settings(config: Config) -> tuple[object, ...]:
    """The sections that the chat process depends on. Empty if there is no such process."""
    is_needed = config.notify or config.web or config.hub
    return (config.notify, config.web, config.people, config.upstream, config.hub) if is_needed else ()
