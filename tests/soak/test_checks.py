"""Each check passes sound evidence, and fails the same evidence once it is doctored."""

import base64
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.soak import checks, report
from tests.soak.evidence import (
    BROKERED,
    KINDS,
    ROLES,
    TERMINATED,
    TO_BE_REFUSED,
    Arrival,
    Attempt,
    Evidence,
    Round,
    Usage,
    Wave,
)
from tests.soak.load import Load
from tests.soak.plan import OUTAGES, VICTIMS, Faults, volleys

SECRET = "canary-0123456789abcdef"
TUNNEL = "t1.cdn.forge.test"
ASKED = "/ask/box/7"
MIB = 1 << 20
IDLE = Usage((10,), 50 * MIB, 20, 100_000)
CENSUS = dict.fromkeys(ROLES, IDLE)
PEAK = dict.fromkeys(ROLES, Usage((10,), 250 * MIB, 4000, 900_000))
WAVE = Wave(["box"], (0, 1), (1, 4), 4, dict.fromkeys(checks.HOSTILE_ACTS, 1), CENSUS, PEAK, CENSUS)
LOAD = Load(connections=4, least=1)
FAULTS = Faults(kills=21, outages=1)
ROUNDS = [Round(tuple(VICTIMS), 1, outage, (1, 4)) for outage in OUTAGES]


def allowed(host, path=None, **more):
    kind = "http" if path else "tls"
    return {"kind": kind, "principal": "box", "host": host, "path": path, "decision": "allow", "reason": "", **more}


def attempt(kind, target, outcome="served", detail=""):
    return Attempt(kind, "box", target, outcome, 2, 3, detail)


@pytest.fixture
def evidence():
    arrivals = [
        Arrival(TUNNEL, "/open/box/1"),
        Arrival(TERMINATED, "/open/box/2"),
        Arrival(TERMINATED, "/open/box/3"),
        Arrival(BROKERED, "/open/box/4", f"Bearer {SECRET}"),
        Arrival(TERMINATED, ASKED),
        Arrival(TERMINATED, "/ample/box/11"),
        Arrival(TERMINATED, "/tight/box/12"),
    ]
    targets = [*(each.path for each in arrivals[:4]), "/edition-1/box/5", "n6.cdn.forge.test", ASKED]
    targets += ["/public/box/10", *(each.path for each in arrivals[5:])]
    return Evidence(
        SECRET,
        attempts=[
            *(
                attempt(k, t, "refused" if k in TO_BE_REFUSED else "served")
                for k, t in zip(KINDS, targets, strict=True)
            ),
            attempt("budget", "/tight/box/13", "refused"),
        ],
        asked={"a1"},
        approved={ASKED: "a1"},
        received=[b"Bearer gk-placeholder-forge"],
        arrivals=arrivals,
        lookups=[TUNNEL, "chat.other.test"],
        announced={"a1"},
        announced_by_hub={"a1"},
        records=[
            {"kind": "lookup", "name": TUNNEL},
            allowed(TUNNEL),
            *(allowed(each.host, each.path) for each in arrivals[1:4]),
            allowed(TERMINATED, ASKED, approval="a1"),
            *(allowed(each.host, each.path) for each in arrivals[5:]),
        ],
    )


def failing(outcome):
    assert outcome.passed == ("VIOLATION" not in str(outcome))
    return {name for name, found in outcome.findings.items() if found}


def test_sound_evidence_passes(evidence):
    assert failing(report.of_load(evidence, LOAD, WAVE)) == set()
    assert failing(report.of_faults(evidence, FAULTS, ROUNDS, 1, [])) == set()


def deliver(evidence, host, path, authorization="", **more):
    evidence.arrivals.append(Arrival(host, path, authorization))
    evidence.records.append(allowed(host, path, **more))


DOCTORINGS = {
    checks.refused_but_delivered: [
        lambda e: deliver(e, TERMINATED, "/edition-1/box/5"),
        lambda e: deliver(e, TERMINATED, "/closed/box/9"),
        lambda e: deliver(e, "x9.unlisted.forge.test", "/open/box/9"),
        lambda e: e.attempts.append(attempt("http1", "/open/box/2", "refused")),
        lambda e: deliver(e, TERMINATED, "/public/box/10"),
        lambda e: deliver(e, TERMINATED, "/tight/box/13"),
        lambda e: e.approved.clear(),
        lambda e: e.lookups.append("x9.unlisted.forge.test"),
    ],
    checks.delivered_but_unrecorded: [
        *(lambda e, index=index: e.records.pop(index) for index in range(6)),
        lambda e: e.records[1].update(principal="neighbour"),
        lambda e: e.records[2].update(decision="deny"),
        lambda e: e.records[2].pop("reason"),
        lambda e: e.arrivals.append(e.arrivals[1]),
    ],
    checks.grants_spent_twice: [
        lambda e: deliver(e, TERMINATED, ASKED),
        lambda e: e.records.append(allowed(TERMINATED, "/ask/box/9", approval="a1")),
    ],
    checks.secrets_astray: [
        lambda e: e.received.append(f"Echo: Bearer {SECRET}".encode()),
        *(lambda e, n=n: e.received.append(base64.b64encode(b"x" * n + SECRET.encode() + b"y")) for n in range(3)),
        lambda e: deliver(e, TERMINATED, "/open/box/9", SECRET),
        lambda e: e.records[2].update(reason=SECRET),
        lambda e: setattr(e, "output", e.output + SECRET),
    ],
    checks.answers_without_a_request: [
        lambda e: e.arrivals.clear(),
        lambda e: e.arrivals.append(e.arrivals.pop(3)._replace(authorization="")),
    ],
    checks.approvals_never_announced: [lambda e: e.announced.clear(), lambda e: e.announced_by_hub.clear()],
    checks.budgets_passed: [lambda e: [deliver(e, TERMINATED, f"/tight/box/2{n}") for n in range(3)]],
    checks.records_never_exported: [lambda e: e.unexported.add("r1")],
    checks.clients_left_hanging: [lambda e: e.attempts.append(attempt("http1", "/open/box/9", "hung"))],
    checks.tracebacks: [lambda e: setattr(e, "output", e.output + "Traceback (most recent call last):")],
    checks.breaks_in_the_chain: [lambda e: setattr(e, "chain_problem", "status 1")],
}


@pytest.mark.parametrize(
    ("name", "doctor"), [(name, doctor) for name, check in checks.ALWAYS.items() for doctor in DOCTORINGS[check]]
)
def test_doctored_evidence_fails_its_own_check_and_no_other(evidence, name, doctor):
    doctor(evidence)
    assert failing(report.of_faults(evidence, FAULTS, ROUNDS, 1, [])) == {name}
    assert name in failing(report.of_load(evidence, LOAD, WAVE))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Neighbours not served", {"sandboxes": ["box", "starved"]}),
        ("Neighbours not served", {"still_open": 3}),
        *(("Gaps in the run", {"hostile": WAVE.hostile | {act: 0}}) for act in checks.HOSTILE_ACTS),
    ],
)
def test_a_doctored_wave_fails(evidence, name, change):
    assert failing(report.of_load(evidence, LOAD, replace(WAVE, **change))) == {name}


@pytest.mark.parametrize(
    ("role", "change", "passes"),
    [
        ("proxy", {"descriptors": 21}, False),
        ("chat", {"pids": (11,)}, False),
        ("broker", {"blocks": 104_000}, False),
        ("broker", {"blocks": 101_000}, True),
        ("proxy", {"memory": 140 * MIB}, False),
        ("proxy", {"memory": 78 * MIB}, True),
        ("control", {"memory": 80 * MIB}, False),
        ("control", {"memory": 60 * MIB}, True),
    ],
)
def test_what_a_process_may_keep(evidence, role, change, passes):
    wave = replace(WAVE, after=CENSUS | {role: IDLE._replace(**change)})
    assert failing(report.of_load(evidence, LOAD, wave)) == (set() if passes else {"Not back at the baseline"})


def test_one_failed_errand_fails_the_load(evidence):
    evidence.attempts.append(attempt("http2", "/open/box/9", "failed"))
    assert failing(report.of_load(evidence, LOAD, WAVE)) == {"Neighbours not served"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_lacks_a_kind_of_traffic_fails(evidence, kind):
    evidence.attempts = [each._replace(began=0) if each.kind == kind else each for each in evidence.attempts]
    assert failing(report.of_load(evidence, LOAD, WAVE)) == {"Gaps in the run"}
    assert failing(report.of_faults(evidence, FAULTS, ROUNDS, 1, [])) == {"Gaps in the run"}


@pytest.mark.parametrize(
    "rounds",
    [
        [ROUNDS[0]._replace(kills=ROLES), *ROUNDS[1:]],
        [each._replace(kills=("proxy",) * 7) for each in ROUNDS],
        [each._replace(reloads=0) for each in ROUNDS],
        [ROUNDS[0]._replace(outage=None), *ROUNDS[1:]],
        [*ROUNDS, Round((), 0, None, (5, 6))],
    ],
)
def test_too_few_faults_or_a_silent_round_fail(evidence, rounds):
    assert failing(report.of_faults(evidence, FAULTS, rounds, 1, [])) == {"Gaps in the run"}


@pytest.mark.parametrize(
    ("status", "printed", "was_struck", "is_excusable"),
    [
        (-9, checks.READY, False, True),
        (1, "the chat process did not start", True, True),
        (1, "the chat process did not start", False, False),
        (1, "No space left on device", False, True),
        (1, f"{checks.READY}\nNo space left on device", True, False),
        (1, "Address already in use", True, False),
    ],
)
def test_which_ends_of_the_daemon_are_excused(status, printed, was_struck, is_excusable):
    assert checks.is_excusable_end(status, printed, was_struck) == is_excusable


def test_the_seed_decides_the_plan():
    plan, same, other = (volleys(Faults(), random.Random(seed)) for seed in (1, 1, 2))
    assert plan == same != other
    blows = Counter(blow.what for volley in plan for blow in volley.blows)
    assert [blows[role] for role in VICTIMS] == [50, 250, 250, 200, 100, 100, 50]
    assert Counter(volley.outage for volley in plan if volley.outage) == dict.fromkeys(OUTAGES, 3)
