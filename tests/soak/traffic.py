"""Well-behaved agents, and the person who approves for them. Each kind of errand has threads of its own."""

import contextlib
import itertools
import random
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from dnslib import RCODE

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.ipc.messages.commands import Decide, Decided
from gatekeeper.policy.approval import Decision
from tests.soak.evidence import BROKERED, KINDS, TERMINATED, TUNNELLED, UNLISTED, Attempt, path_for
from tests.soak.lines import BROKEN, Line
from tests.soak.service import APPROVER

HELD = ("tunnel", "http1", "http2", "brokered")  # the kinds whose connection can be kept
_RACERS = 3
_CALL = b'{"model": "m", "max_tokens": 50}'
_BODY = b'{"deploy": true}'


class Traffic:
    def __init__(self, stage):
        self._stage = stage
        self._evidence = stage.evidence
        self._serials = itertools.count()
        self._spent = []  # requests that were approved once, and may be tried again at any time

    @contextlib.contextmanager
    def flowing(self, boxes, *more, threads=2, pause=0.05):
        """Each of `more` is called again and again too, with a source of chance. `pause` is the average in seconds."""
        done = threading.Event()

        def repeat(work, chance):
            while not done.wait(chance.uniform(0, 2 * pause)):
                work(chance)

        def errands(kind):
            turns = itertools.cycle(self._stage.chance.sample(boxes, len(boxes)))
            return lambda chance: self.run(kind, next(turns), chance)

        works = [*map(errands, KINDS)] * threads + [*more]
        with ThreadPoolExecutor(len(works)) as pool:
            running = [pool.submit(repeat, work, random.Random(self._stage.chance.random())) for work in works]
            try:
                yield
            finally:
                done.set()
        for thread in running:
            thread.result()
        self._spent.clear()

    def run(self, kind, box, chance) -> Attempt:
        if kind in HELD:
            return self._note(kind, box, self._path("open", box), lambda path: self._fetch(kind, box, path, chance))
        if kind in ("model", "budget"):
            path = self._path("ample" if kind == "model" else "tight", box) + "/v1/chat/completions"
            return self._note(kind, box, path, lambda path: self._call_model(box, path, chance))
        others = {"refusal": self._trespass, "dns": self._look_up, "approval": self._seek_approval, "mark": self._leak}
        return others[kind](box, chance)

    def open(self, kind, box, chance) -> Line:
        host, protocols = {
            "tunnel": (f"t{next(self._serials)}{TUNNELLED}", ["http/1.1", "h2"]),
            "http1": (TERMINATED, ["http/1.1", "http/1.1", "plain"]),
            "http2": (TERMINATED, ["h2"]),
            "brokered": (BROKERED, ["http/1.1", "h2"]),
        }[kind]
        return Line(box, host, chance.choice(protocols), self._evidence.received)

    def use(self, kind, line) -> Attempt:
        return self._note(kind, line.box, self._path("open", line.box), lambda path: _outcome(line.request(path), path))

    def _path(self, zone, box):
        return path_for(zone, box.name, next(self._serials))

    def _note(self, kind, box, target, errand) -> Attempt:
        began = time.monotonic()
        try:
            outcome, detail = errand(target)
        except BROKEN as error:
            outcome, detail = "hung" if isinstance(error, TimeoutError) else "failed", repr(error)
        attempt = Attempt(kind, box.name, target, outcome, began, time.monotonic(), detail)
        self._evidence.attempts.append(attempt)
        return attempt

    def _fetch(self, kind, box, path, chance):
        with self.open(kind, box, chance) as line:
            return _outcome(line.request(path, chance.choice([None, _BODY])), path)

    def _call_model(self, box, path, chance):
        with self.open(chance.choice(HELD[1:]), box, chance) as line:
            reply = line.request(path, _CALL)
        return ("served", "") if reply.status == 200 and b'"usage"' in reply.body else _outcome(reply, path)

    def _leak(self, box, chance):
        """It is marked only once, so a mark that the daemon loses is not set again."""

        def fetch(kind, zone):
            lane = chance.choice(HELD[1:])
            return self._note(kind, box, self._path(zone, box), lambda path: self._fetch(lane, box, path, chance))

        with box.marking:
            if box.is_marked is None:
                fetch("http1", "public")  # the twin
            if not box.is_marked:
                box.is_marked = (marking := fetch("http1", "private")).went_well
        return fetch("mark", "public") if box.is_marked else marking

    def _look_up(self, box, chance):
        return self._note("dns", box, f"n{next(self._serials)}{TUNNELLED}", lambda name: _resolution(box, name))

    def _trespass(self, box, chance):
        way, kind = chance.choice(["name", "handshake", "path", "old rule"]), chance.choice(HELD[1:])
        name = f"x{next(self._serials)}{UNLISTED}"
        if way == "name":
            return self._note("refusal", box, name, lambda name: _resolution(box, name))
        if way == "handshake":
            return self._note("refusal", box, name, lambda name: _handshake(box, name))
        zone = "closed" if way == "path" else f"edition-{self._stage.service.in_force - 1}"
        if way == "old rule":  # its twin, which passes unless a reload is under way
            twin = self._path(f"edition-{self._stage.service.in_force}", box)
            self._note(kind, box, twin, lambda path: self._fetch(kind, box, path, chance))
        return self._note("refusal", box, self._path(zone, box), lambda path: self._fetch(kind, box, path, chance))

    def _seek_approval(self, box, chance):
        if self._spent and chance.random() < 0.5:
            self._withdraw(self._replay(*chance.choice(self._spent)))
        route = chance.choice([TERMINATED, BROKERED]), chance.choice(["http/1.1", "h2"])
        with contextlib.nullcontext() if box.is_marked else box.marking:  # a new mark cancels an approval
            path = self._path("ask", box)
            return self._note("approval", box, path, lambda path: self._deploy(box, route, path, chance))

    def _deploy(self, box, route, path, chance):
        """Ask, have it approved, and send it several times at once."""
        reply = self._post(box, route, path)
        if (approval := self._awaited(reply)) is None:
            return _outcome(reply, path)
        self._evidence.approved[path] = approval
        problem = self._decide(
            approval, "approve", by=chance.choice(["chat", "hub", "command"])
        )  # it may have worked even so
        with ThreadPoolExecutor(_RACERS) as pool:
            replies = list(pool.map(lambda _: self._replay(box, route, path), range(chance.randint(1, _RACERS))))
        self._spent.append((box, route, path))
        for reply in replies:
            self._withdraw(reply)
        outcomes = [_outcome(reply, path) for reply in replies if reply]
        return ("served", "") if ("served", "") in outcomes else ("failed", f"{problem} {outcomes}")

    def _post(self, box, route, path):
        with Line(box, *route, self._evidence.received) as line:
            return line.request(path, _BODY)

    def _replay(self, box, route, path):
        with contextlib.suppress(*BROKEN):
            return self._post(box, route, path)
        return None

    def _awaited(self, reply) -> str | None:
        if reply is None or reply.headers["Gatekeeper-Decision"] != "ask":
            return None
        self._evidence.asked.add(approval := reply.json["approval"]["id"])
        return approval

    def _withdraw(self, reply):
        """A repeat asks for a new approval. It is denied, or these would use up the sandbox's share."""
        if approval := self._awaited(reply):
            self._decide(approval, "deny", by="command")

    def _decide(self, approval, decision, *, by) -> str | None:
        """What went wrong, if anything."""
        try:
            if by != "command":
                reply = getattr(self._stage.servers, by).decide(approval, decision, APPROVER)
                return None if reply.status == 200 else f"{reply.status} {reply.body}"
            message = Decide(Decision(approval, decision == "approve"))
            self._stage.service.call(message, Decided)
        except (GatekeeperError, *BROKEN) as error:
            return repr(error)
        return None


def _outcome(reply, path):
    if reply.status == 200 and reply.body.startswith(f"{path} ".encode()):
        return "served", ""
    return "refused" if reply.headers["Gatekeeper-Decision"] else "failed", f"{reply.status} {reply.body[:300]}"


def _resolution(box, name):
    reply = box.query(name)
    code = RCODE[reply.header.rcode]
    return "served" if reply.rr else "refused" if code == "NXDOMAIN" else "failed", code


def _handshake(box, name):
    """To a listed host's address, in another's name."""
    try:
        box.tls(TERMINATED, server_name=name).close()
    except ssl.SSLError as error:
        if "ACCESS_DENIED" not in str(error):
            raise
        return "refused", ""
    return "served", ""
