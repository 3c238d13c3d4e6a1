"""The second half: kills, reloads and outages under traffic."""

import contextlib
import itertools
import signal
import time

from gatekeeper.core.errors import GatekeeperError
from tests.lab.disk import filled
from tests.lab.processes import status_of
from tests.soak import checks
from tests.soak.boxes import attached, behind_gateway, launched
from tests.soak.evidence import Round
from tests.soak.plan import VICTIMS, Faults, Volley, volleys
from tests.soak.stage import PATIENCE, wait_for
from tests.soak.traffic import HELD, Traffic

_RECOVERY_SECONDS = 5
_SYMPTOMS = {
    "disk": rb"cannot write its records",
    "resolver": rb"cannot resolve t",
    "chat": rb"channel 'webhook': the (call to the )?service",
}


def _is_doomed(pid) -> bool:
    """Whether it has been killed already. It may take a moment to go, and is not to be counted twice."""
    return bool(int(status_of(pid).get("ShdPnd", "100"), 16) & 1 << signal.SIGKILL - 1)


class Ordeal:
    def __init__(self, stage, faults: Faults):
        self.rounds: list[Round] = []
        self.problems: list[str] = []  # ways in which the daemon did not recover
        self.visitors = 0
        self._stage = stage
        self._service = stage.service
        self._faults = faults
        self._traffic = Traffic(stage)
        self._serials = itertools.count()
        self._was_struck_starting = False

    def run(self):
        stage, service, planned = self._stage, self._service, volleys(self._faults, self._stage.chance)
        service.start()
        assert wait_for(service.status), "the daemon did not start"
        with contextlib.ExitStack() as stack:
            makers = itertools.islice(itertools.cycle([launched, attached, behind_gateway]), self._faults.sandboxes)
            boxes = [
                stack.enter_context(make(stage.command, f"box-{n}", stage.evidence)) for n, make in enumerate(makers)
            ]
            with self._traffic.flowing(boxes, self._visit, threads=1, pause=0.2):
                for volley in planned:
                    self._round(volley)
                    if self.problems:
                        break
            for box in boxes:
                if not wait_for(lambda box=box: self._traffic.run("brokered", box, stage.chance).went_well, 15):
                    self.problems.append(f"{box.name} did not get its network back")
            stage.let_chat_catch_up()
        if not wait_for(lambda: (status := service.status()) and status.sandboxes == 0, 15):
            self.problems.append("the daemon keeps sandboxes that have ended")

    def _visit(self, chance):
        """A sandbox that comes and goes, so that faults also land on attaching, marking, spending and detaching."""
        name = f"visitor-{next(self._serials)}"
        with contextlib.suppress(GatekeeperError), attached(self._stage.command, name, self._stage.evidence) as box:
            self.visitors += self._traffic.run(chance.choice(HELD), box, chance).went_well
            for kind in ("mark", "budget", "budget", "mark", "budget", "budget"):
                self._traffic.run(kind, box, chance)
        time.sleep(0.5)

    def _round(self, volley: Volley):
        kills, missed, reloads = [], [], 0
        with self._suffering(volley) as outage:
            for blow, is_hasty, pause in volley.blows:
                if missed and outage == "disk":
                    # The daemon cannot start until there is room, and meanwhile a gateway's clients can only wait.
                    missed += [blow] * (blow in VICTIMS)
                    continue
                if not is_hasty:  # on a full disk it may be unable to start
                    wait_for(lambda: self._keep_running() and self._service.status(), _RECOVERY_SECONDS)
                time.sleep(pause)
                if blow == "reload":
                    reloads += self._service.reload()
                elif blow == "hang-up":
                    self._hang_up()
                else:
                    (kills if self._kill(blow, _RECOVERY_SECONDS) else missed).append(blow)
        kills += [role for role in missed if self._kill(role, PATIENCE)]
        ended, first = time.monotonic(), len(self._stage.evidence.attempts)

        def missing():
            return list(checks.kinds_short_of(1, self._stage.evidence.attempts[first:], (ended, time.monotonic())))

        if not wait_for(lambda: self._keep_running() and not missing() and self._service.status(), pause=0.1):
            self.problems.append(f"no recovery from round {len(self.rounds) + 1}, {volley}: {missing()}")
        self.rounds.append(Round(tuple(kills), reloads, outage, (ended, time.monotonic())))

    def _keep_running(self) -> bool:
        """As systemd would."""
        self._stage.servers.hub.keep_running()
        if (status := self._service.process.poll()) is not None:
            if not checks.is_excusable_end(status, self._service.printed(), self._was_struck_starting):
                self.problems.append(
                    f"the daemon ended by itself in round {len(self.rounds) + 1}, with status {status}"
                )
            self._service.start()
            self._was_struck_starting = False
        return True

    def _kill(self, role, seconds) -> bool:
        def unstruck():
            pids = self._stage.servers.hub.pids() if role == "hub" else self._service.pids(role)
            return [pid for pid in pids if not _is_doomed(pid)]

        pids = wait_for(lambda: self._keep_running() and unstruck(), seconds, pause=0.02)
        has_started = checks.READY in self._service.printed()
        if not pids or not self._service.kill(self._stage.chance.choice(pids)):
            return False
        self._was_struck_starting |= not has_started and role != "hub"
        if role == "supervisor":
            self._service.process.wait()
            self._keep_running()
        return True

    def _hang_up(self):
        """Unless the daemon is too young to catch the signal."""
        self._service.edit()
        if int(status_of(self._service.process.pid).get("SigCgt", "0"), 16) & 1 << signal.SIGHUP - 1:
            self._service.process.send_signal(signal.SIGHUP)

    @contextlib.contextmanager
    def _suffering(self, volley: Volley):
        """Gives the outage, if there is one and the daemon has met it."""
        if (outage := volley.outage) is None:
            yield None
            return
        service, servers, symptom = self._service, self._stage.servers, _SYMPTOMS[outage]
        before = service.lines_with(symptom)
        with filled(service.state.path) if outage == "disk" else servers.dead(outage, is_silent=volley.is_silent):
            yield outage if wait_for(lambda: service.lines_with(symptom) - before, pause=0.3) else None
