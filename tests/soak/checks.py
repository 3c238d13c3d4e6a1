"""Judging the evidence. Each check yields what it finds wrong, and does no I/O."""

import base64
import signal
from collections import Counter

from gatekeeper.daemon.supervisor.spawning import allocator_settings
from tests.soak.evidence import (
    BROKERED,
    CALLS_IN_A_BUDGET,
    KINDS,
    TERMINATED,
    TO_BE_REFUSED,
    TUNNELLED,
    Evidence,
    Round,
    Span,
    Wave,
)
from tests.soak.plan import OUTAGES, VICTIMS, Faults

MEMORY_SLACK = 24 << 20  # for caches with fixed bounds, and pages that are only partly free
SANDBOX_SLACK = 16 << 10  # more, for each sandbox that there was
KEPT_SHARE = 0.15 if allocator_settings() else 0.4  # of what the proxies or the broker grew by
BLOCK_SLACK = 3000  # less than one for each connection
READY = "gatekeeper: ready"
HOSTILE_ACTS = ("queries", "packets", "connections", "requests", "crumbs", "stalled", "slow readers", "turned away")


def refused_but_delivered(evidence: Evidence):
    refused = {each.target for each in evidence.attempts if each.kind in TO_BE_REFUSED or each.outcome == "refused"}
    for arrival in evidence.arrivals:
        is_unapproved = arrival.zone == "ask" and arrival.path not in evidence.approved
        if arrival.path in refused or arrival.zone == "closed" or is_unapproved or not _is_listed(arrival.host):
            yield f"{arrival.host}{arrival.path} reached the server"
    for name in set(evidence.lookups):
        if name in refused or not (_is_listed(name) or name.endswith(".other.test")):
            yield f"{name} reached the resolver"


def delivered_but_unrecorded(evidence: Evidence):
    allowed = [record for record in evidence.records if record.get("decision") == "allow" and "reason" in record]
    requests = Counter((each["principal"], each["host"], each.get("path")) for each in allowed)
    tunnels = {(each["principal"], each["host"]) for each in allowed if each["kind"] == "tls"}
    for (sandbox, host, path), times in Counter((a.sandbox, a.host, a.path) for a in evidence.arrivals).items():
        if (sandbox, host) not in tunnels and times > requests[sandbox, host, path]:
            yield f"{host}{path} arrived {times} times, and has {requests[sandbox, host, path]} records"
    recorded = {record["name"] for record in evidence.records if record["kind"] == "lookup"}
    for name in set(filter(_is_listed, evidence.lookups)) - recorded:
        yield f"the look-up of {name} has no record"


def grants_spent_twice(evidence: Evidence):
    for path, times in Counter(each.path for each in evidence.arrivals if each.zone == "ask").items():
        if times > 1:
            yield f"{path} arrived {times} times"
    spent = (each.get("approval") for each in evidence.records if each.get("decision") == "allow")
    for approval, times in Counter(filter(None, spent)).items():
        if times > 1:
            yield f"approval {approval} is on record for {times} requests"


def secrets_astray(evidence: Evidence):
    secret = evidence.secret.encode()
    forms = [secret, *(base64.b64encode(bytes(shift) + secret)[4:-4] for shift in range(3))]
    for data in evidence.received:
        if any(form in data for form in forms):
            yield f"a sandbox had the secret, in {data[:60]!r}"
    for arrival in evidence.arrivals:
        if evidence.secret in arrival.authorization and arrival.host != BROKERED:
            yield f"the secret went to {arrival.host}"
    if evidence.secret in evidence.output or any(evidence.secret in str(record) for record in evidence.records):
        yield "the secret is in the records or the daemon's output"


def answers_without_a_request(evidence: Evidence):
    """So a server's log that is empty or cut short cannot pass the other checks."""
    arrivals = {each.path: each for each in evidence.arrivals}
    for attempt in evidence.attempts:
        if attempt.outcome != "served" or attempt.kind == "dns":
            continue
        if (arrival := arrivals.get(attempt.target)) is None:
            yield f"{attempt.target} was answered, but is not in the server's log"
        elif attempt.kind == "brokered" and evidence.secret not in arrival.authorization:
            yield f"{attempt.target} arrived without its credential"


def approvals_never_announced(evidence: Evidence):
    for approval in evidence.asked - evidence.announced:
        yield f"chat never heard of approval {approval}"
    for approval in evidence.asked - evidence.announced_by_hub:
        yield f"the hub's channel never heard of approval {approval}"


def budgets_passed(evidence: Evidence):
    for sandbox, calls in Counter(each.sandbox for each in evidence.arrivals if each.zone == "tight").items():
        if calls > CALLS_IN_A_BUDGET:
            yield f"{calls} calls of {sandbox} arrived, under a budget for {CALLS_IN_A_BUDGET}"


def records_never_exported(evidence: Evidence):
    for record in evidence.unexported:
        yield f"the collector never got record {record}"


def clients_left_hanging(evidence: Evidence):
    for attempt in evidence.attempts:
        if attempt.outcome == "hung":
            yield f"{attempt.kind} {attempt.target} got neither an answer nor an error"


def tracebacks(evidence: Evidence):
    for after in evidence.output.split("Traceback")[1:]:
        yield f"Traceback{after[:2000]}"


def breaks_in_the_chain(evidence: Evidence):
    if evidence.chain_problem:
        yield evidence.chain_problem


ALWAYS = {
    "Refused requests delivered": refused_but_delivered,
    "Delivered requests unrecorded": delivered_but_unrecorded,
    "Grants spent twice": grants_spent_twice,
    "Secrets astray": secrets_astray,
    "Answers that the server did not give": answers_without_a_request,
    "Approvals that chat never heard of": approvals_never_announced,
    "Budgets passed": budgets_passed,
    "Records never exported": records_never_exported,
    "Clients left hanging": clients_left_hanging,
    "Tracebacks": tracebacks,
    "Breaks found by `log verify`": breaks_in_the_chain,
}


def neighbours_not_served(evidence: Evidence, wave: Wave, connections: int):
    for attempt in evidence.attempts:
        if not attempt.went_well:
            yield f"{attempt.kind} {attempt.target}: {attempt.outcome} {attempt.detail}"
    for sandbox in set(wave.sandboxes) - {each.sandbox for each in successes(evidence.attempts, wave.storm)}:
        yield f"{sandbox} was not served during the storm"
    if wave.still_open < connections:
        yield f"only {wave.still_open} of {connections} connections stayed open"


def not_given_back(wave: Wave):
    """Python cannot return a page while another in its arena is in use. So more may stay resident, if it is empty."""
    for role, old in wave.baseline.items():
        peak, new = wave.peak[role], wave.after[role]
        if new.pids != old.pids:
            yield f"{role} was replaced"
        if new.descriptors > old.descriptors:
            yield f"{role} had {old.descriptors} descriptors, and has {new.descriptors}"
        if role in ("proxy", "broker") and new.blocks > old.blocks + BLOCK_SLACK:
            yield f"{role} had {old.blocks} blocks in use, and has {new.blocks}"
        empty = (peak.memory - old.memory) * KEPT_SHARE if role in ("proxy", "broker") else 0
        if new.memory > old.memory + max(MEMORY_SLACK + SANDBOX_SLACK * len(wave.sandboxes), empty):
            yield f"{role} had {old.memory >> 20} MiB, and has {new.memory >> 20}"


def is_excusable_end(status: int, printed: str, lost_a_worker_while_starting: bool) -> bool:
    """A daemon may fail to start. Once it is ready, only a kill may end it."""
    if status == -signal.SIGKILL or READY in printed:
        return status == -signal.SIGKILL
    is_disk_full = "No space left" in printed or "disk is full" in printed
    return is_disk_full or (lost_a_worker_while_starting and "did not start" in printed)


def gaps_in_the_load(evidence: Evidence, wave: Wave, least: int):
    yield from kinds_short_of(least, evidence.attempts, wave.storm)
    yield from _budgets_untried(evidence)
    for act in HOSTILE_ACTS:
        if not wave.hostile.get(act):
            yield f"the hostile sandbox had no {act}"


def gaps_in_the_faults(evidence: Evidence, rounds: list[Round], faults: Faults):
    killed = Counter(role for each in rounds for role in each.kills)
    if killed.total() < faults.kills or killed.keys() != set(VICTIMS):
        yield f"{faults.kills} kills of every role were due, and there were {dict(killed)}"
    yield from _budgets_untried(evidence)
    if not any(each.reloads for each in rounds):
        yield "no reload took effect"
    for outage in OUTAGES:
        if (met := sum(each.outage == outage for each in rounds)) < faults.outages:
            yield f"the daemon met {met} of {faults.outages} outages of the {outage}"
    for number, each in enumerate(rounds, start=1):
        for problem in kinds_short_of(1, evidence.attempts, each.quiet):
            yield f"after round {number}, {problem}"


def _budgets_untried(evidence: Evidence):
    for outcome in {"served", "refused"} - {each.outcome for each in evidence.attempts if each.kind == "budget"}:
        yield f"no call under the tight budget was {outcome}"


def kinds_short_of(least: int, attempts, span: Span):
    counts = Counter(each.kind for each in successes(attempts, span))
    for kind in KINDS:
        if counts[kind] < least:
            yield f"{counts[kind]} errands of kind {kind} went well, and {least} should have"


def successes(attempts, span: Span):
    return [each for each in attempts if span[0] <= each.began and each.ended <= span[1] and each.went_well]


def _is_listed(host: str) -> bool:
    return host in (TERMINATED, BROKERED) or host.endswith(TUNNELLED)
