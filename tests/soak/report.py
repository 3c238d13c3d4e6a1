"""What a half measured and what its checks found, as a table."""

import statistics
from collections import Counter
from dataclasses import dataclass

from tests.soak import checks
from tests.soak.evidence import KINDS, ROLES, Evidence, Round, Wave
from tests.soak.plan import OUTAGES, VICTIMS

_SHOWN = 5  # findings of each check


@dataclass
class Report:
    figures: dict[str, str]
    findings: dict[str, list[str]]

    @property
    def passed(self) -> bool:
        return not any(self.findings.values())

    def __str__(self):
        rows = {**self.figures, **{name: f"{len(found):,}" for name, found in self.findings.items()}}
        width = max(map(len, rows))
        lines = [f"  {name:{width}}  {value}" for name, value in rows.items()]
        lines += [f"VIOLATION: {name}: {each}" for name, found in self.findings.items() for each in found[:_SHOWN]]
        return "\n".join(lines)


def of_load(evidence: Evidence, load, wave: Wave) -> Report:
    def waits(span):
        served = checks.successes(evidence.attempts, span)
        return _spread([each.ended - each.began for each in served if each.kind not in ("approval", "model", "budget")])

    def usage(role):
        stages = [census[role] for census in (wave.baseline, wave.peak, wave.after)]
        units = {
            "MiB": [each.memory >> 20 for each in stages],
            "descriptors": [each.descriptors for each in stages],
            "blocks": [each.blocks for each in stages],
        }
        return "; ".join(
            " / ".join(f"{n:,}" for n in found) + f" {unit}" for unit, found in units.items() if any(found)
        )

    figures = {
        "Sandboxes": f"{len(wave.sandboxes)} and a hostile one, {load.gateways} of them behind gateways",
        "All resumed after a kill of the daemon": f"{wave.restart:.1f} s",
        "Connections open throughout": f"{wave.still_open:,}",
        "The hostile sandbox": _listed(Counter(wave.hostile), checks.HOSTILE_ACTS),
        "Errands that went well in the storm": _by_kind(evidence, [wave.storm]),
        "An errand in the calm": waits(wave.calm),
        "An errand in the storm": waits(wave.storm),
        **{f"Before / storm / after: {role}": usage(role) for role in ROLES},
    }
    findings = {
        "Neighbours not served": checks.neighbours_not_served(evidence, wave, load.connections),
        "Not back at the baseline": checks.not_given_back(wave),
        "Gaps in the run": checks.gaps_in_the_load(evidence, wave, load.least),
    }
    return _report(evidence, figures, findings)


def of_faults(evidence: Evidence, faults, rounds: list[Round], visitors: int, problems: list[str]) -> Report:
    figures = {
        "Kills": _listed(Counter(role for each in rounds for role in each.kills), VICTIMS),
        "Rounds of faults": f"{len(rounds)}, with {sum(each.reloads for each in rounds)} confirmed reloads",
        "Outages": _listed(Counter(each.outage for each in rounds), OUTAGES),
        "Sandboxes that came and went": f"{visitors:,}",
        "Errands that went well between rounds": _by_kind(evidence, [each.quiet for each in rounds]),
        "Errands that a fault broke": f"{sum(not each.went_well for each in evidence.attempts):,}",
        "Until every kind is served again": _spread([each.quiet[1] - each.quiet[0] for each in rounds]),
    }
    findings = {
        "Failures to recover": problems,
        "Gaps in the run": checks.gaps_in_the_faults(evidence, rounds, faults),
    }
    return _report(evidence, figures, findings)


def _report(evidence, figures, findings) -> Report:
    seen = (
        f"{len(evidence.arrivals):,} requests, {len(evidence.lookups):,} queries, {len(evidence.announced):,} approvals"
    )
    always = {name: check(evidence) for name, check in checks.ALWAYS.items()}
    return Report(
        figures | {"In the servers' logs": seen, "Records": f"{len(evidence.records):,}"},
        {name: list(found) for name, found in (always | findings).items()},
    )


def _by_kind(evidence, spans) -> str:
    return _listed(Counter(each.kind for span in spans for each in checks.successes(evidence.attempts, span)), KINDS)


def _listed(counts, names) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in names)


def _spread(seconds) -> str:
    if len(seconds) < 2:
        return "too few"
    median, high = statistics.median(seconds), statistics.quantiles(seconds, n=100, method="inclusive")[-1]
    return f"median {median * 1000:,.0f} ms, 99th percentile {high * 1000:,.0f} ms, most {max(seconds) * 1000:,.0f} ms"
