"""`rules`: checking, testing, explaining, comparing and learning rules. The work is in tools/rules."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from gatekeeper.audit.reader import read_all, read_records
from gatekeeper.cli import options
from gatekeeper.cli.options import FILE, checked, parse_labels, parse_marks, print_json, say, warn
from gatekeeper.config.load import assemble, load
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import UsageError
from gatekeeper.core.text import counted
from gatekeeper.policy import mark_uses, values
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.model import Pod
from gatekeeper.tools.rules import replay, report, specs, testing
from gatekeeper.tools.rules.check import Code, config_warnings
from gatekeeper.tools.rules.diff import aligned, widenings
from gatekeeper.tools.rules.editor_schema import json_schema
from gatekeeper.tools.rules.explain import candidates
from gatekeeper.tools.rules.learn import as_yaml, learn_rules
from gatekeeper.tools.rules.recorded import RecordedCrossing, recorded_crossings
from gatekeeper.tools.rules.simulator import Outcome, Simulator

_FORMAT = 1  # of what --json prints

_log_option = click.option("--log", metavar="FILE", type=FILE, help="Records to read. Default: the state directory's.")


@click.group()
def rules() -> None:
    """Work with a configuration, without a daemon, root or its secrets."""


@rules.command()
@options.config(required=True)
@click.option("--strict", is_flag=True, help="Exit 1 if there is a warning.")
@click.option("--ignore", type=click.Choice(get_args(Code)), multiple=True, help="Leave out one kind of warning.")
@options.json_and_state
def check(config_file: Path, strict: bool, ignore: tuple[str, ...], as_json: bool, state: StateDir) -> None:
    """Check a configuration, and warn of what is probably not meant. Does not read its secrets or CA files."""
    assembly = assemble(config_file)
    config, policy = assembly.config, Policy(assembly.config)
    found = [
        (assembly.located(key, cause), code)
        for code, key, cause in config_warnings(policy, time.time())
        if code not in ignore
    ]
    if as_json:
        listed = [{**place._asdict(), "file": str(place.file), "code": code} for place, code in found]
        sizes = {"rules": len(config.rules), "credentials": len(config.credentials)}
        print_json({"format": _FORMAT, **sizes, "policy": policy.digest, "warnings": listed})
    else:
        for place, code in found:
            click.echo(f"{place._replace(cause=f'warning: {place.cause}')} [{code}]", err=True)
        counts = f"{counted(len(config.rules), 'rule')}, {counted(len(config.credentials), 'credential')}"
        say(f"valid: {counts}, policy {policy.digest}")
    sys.exit(1 if strict and found else 0)


@rules.command()
@options.config()
@click.argument("paths", metavar="[TESTFILE|FOLDER]...", nargs=-1, type=FILE)
@click.option("--junit", metavar="FILE", type=FILE, help="Also write the results as JUnit XML.")
@click.option("--fail-on-untested", is_flag=True, help="Exit 1 if some rule decides no test.")
@options.json_and_state
def test(
    config_file: Path | None,
    paths: tuple[Path, ...],
    junit: Path | None,
    fail_on_untested: bool,
    as_json: bool,
    state: StateDir,
) -> None:
    """Compare verdicts with those expected. By default, runs the NAME.test.yaml beside each file of rules."""
    files, main = testing.under(paths), {}
    if config_file is not None:
        assembly = assemble(config_file)
        files, main = files or testing.beside(assembly.files), {config_file: Simulator(Policy(assembly.config))}
    if not files:
        cure = f"write {config_file.with_suffix('.test.yaml')}" if config_file else "give -c FILE"
        raise UsageError(f"there are no tests to run; {cure}, or name a test file")
    now = time.time()
    results = [testing.result_of(case) for file in files for case in testing.read_cases(file, main, now)]
    untested = testing.untested(results, main)
    failed = [result for result in results if result.failure]
    if junit is not None:
        try:
            junit.write_bytes(testing.as_junit(results))
        except OSError as error:
            raise UsageError(f"--junit: cannot write {junit}: {error.strerror}") from None
    if as_json:
        tests = [
            {"file": str(each.case.file), "line": each.case.line, "name": each.name, "failure": each.failure}
            | _outcome_fields(each.outcome)
            for each in results
        ]
        missed = [{"file": str(file), "rule": name} for file, name in untested]
        counts = {"passed": len(results) - len(failed), "failed": len(failed)}
        print_json({"format": _FORMAT, **counts, "tests": tests, "untested": missed})
    else:
        for result in failed:
            say(f"{result.case.file}:{result.case.line}: FAILED {result.name}: {result.failure}")
        for file, name in untested:
            say(f"{file}: untested rule: {name}")
        say(f"{len(results) - len(failed)} passed, {len(failed)} failed, {counted(len(untested), 'untested rule')}")
    sys.exit(1 if failed or (fail_on_untested and untested) else 0)


@rules.command()
@options.config(required=True)
@click.argument(
    "words", metavar="METHOD URL | connect HOST:PORT | connect POSTGRES-URL | resolve NAME", nargs=-1, required=True
)
@click.option("-H", "--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="A request header.")
@click.option("--body", metavar="TEXT|@FILE", help="The request's body.")
@click.option("--graphql", metavar="DOCUMENT", help="Send a GraphQL document.")
@click.option("--tool", metavar="NAME", help="Call an MCP tool, with no arguments.")
@click.option("--push", metavar="REF", multiple=True, help="Push to a branch or ref.")
@click.option("--push-option", "options", metavar="TEXT", multiple=True, help="As git push -o.")
@click.option("--age", metavar="DURATION", help="How long ago the package was published.")
@click.option("--tls/--no-tls", default=None, help="Whether a connection speaks TLS. Default: only on port 443.")
@click.option("--address", metavar="ADDRESS", help="What the name resolves to.")
@click.option("--label", "labels", metavar="K=V", multiple=True, help="A label of the sandbox.")
@click.option("--mark", "marks", metavar="NAME", multiple=True, help="A mark that the sandbox has.")
@click.option("--user", metavar="NAME", help="Who launched the sandbox. Default: nobody, or root for a pod.")
@click.option("--principal", metavar="NAME", help="On whose behalf. Default: the user.")
@click.option("--pod", metavar="NAMESPACE/NAME[/ACCOUNT]", help="The sandbox is this pod, with this service account.")
@click.option("--now", metavar="TIME", help="Such as 2027-03-31T18:00:00Z.")
@options.json_and_state
def explain(config_file: Path, words: tuple[str, ...], as_json: bool, state: StateDir, **given: Any) -> None:
    """Give the verdict on one crossing, and the clauses of each rule that held or failed."""
    try:
        probe = specs.probe_of(_spec(words, **given), time.time())
    except specs.BadSpec as error:
        raise UsageError(f"{error.key}: {error}") from None
    simulator = Simulator(Policy(load(config_file)))
    mark_uses.check_known(simulator.policy, probe.sandbox.marks)
    outcome = simulator.outcome(probe)
    found = candidates(simulator, probe, outcome)
    if as_json:
        print_json({"format": _FORMAT, **_outcome_fields(outcome), "candidates": msgspec.to_builtins(found)})
    else:
        say(*report.explanation(outcome, found))


@rules.command()
@click.argument("old_file", metavar="OLD", type=FILE)
@click.argument("new_file", metavar="NEW", type=FILE)
@click.option("--fail-on-widen", is_flag=True, help="Exit 1 if anything widened, or may have.")
@_log_option
@options.json_and_state
def diff(old_file: Path, new_file: Path, fail_on_widen: bool, log: Path | None, as_json: bool, state: StateDir) -> None:
    """Say what a change widens, and which recorded crossings would get another verdict."""
    old, new = (load(file) for file in (old_file, new_file))
    old, now = aligned(old, new, old_file.absolute().parent, new_file.absolute().parent), time.time()
    found, seen, changes = widenings(old, new, now), None, []
    try:
        conditions = " ".join(rule.when or "" for rule in (*old.rules, *new.rules))
        seen = _recorded(log, state, by_sandbox="sandbox" in conditions, by_time="now" in conditions)
        changes = list(replay.verdict_changes(seen, Simulator(Policy(old)), Simulator(Policy(new)), now))
    except UsageError as error:
        if log is not None:
            raise
        warn(f"no records were compared: {error}")
    if as_json:
        changed = [{**each._asdict(), "seen": str(each.seen), "count": each.seen.count} for each in changes]
        widened = [each._asdict() for each in found]
        print_json({"format": _FORMAT, "widened": widened, "records": None if seen is None else changed})
    else:
        say(*report.widened(found))
        if seen is not None:
            say(*report.changed_verdicts(changes, sum(each.count for each in seen)))
    sys.exit(1 if fail_on_widen and found else 0)


@rules.command()
@options.config()
@click.option("--all", "everything", is_flag=True, help="Cover every crossing, and not only the refusals.")
@click.option("--sandbox", "ids", metavar="ID", multiple=True, help="Only this sandbox; the start of its id will do.")
@click.option("--label", "labels", metavar="K=V", multiple=True, help="Only sandboxes with it; the rules get it too.")
@_log_option
@options.json_and_state
def learn(
    config_file: Path | None,
    everything: bool,
    ids: tuple[str, ...],
    labels: tuple[str, ...],
    log: Path | None,
    as_json: bool,
    state: StateDir,
) -> None:
    """Print the narrowest rules that allow what was refused. With -c, only those that it still needs."""
    current, wanted = load(config_file) if config_file else None, parse_labels(labels)
    seen = _recorded(log, state, by_sandbox=bool(ids), by_time=False)
    chosen = [each for each in seen if each.sandbox.startswith(ids or "") and wanted.items() <= each.labels.items()]
    if (ids or labels) and not chosen:
        raise UsageError("no recorded crossing is from such a sandbox")
    learned = learn_rules(chosen, current, wanted, time.time(), everything=everything)
    if as_json:
        left_out = [{"seen": str(each), "why": why} for each, why in learned.left_out]
        listed = msgspec.to_builtins([rule for rule, _ in learned.rules])
        print_json({"format": _FORMAT, "rules": listed, "left_out": left_out})
    else:
        click.echo(as_yaml(learned), nl=False)


@rules.command("schema")
@options.json_and_state
def schema_command(as_json: bool, state: StateDir) -> None:
    """Print a JSON Schema of the configuration, for editors."""
    click.echo(json.dumps(json_schema(), indent=None if as_json else 2))


def _spec(
    words: tuple[str, ...],
    headers: tuple[str, ...],
    body: str | None,
    tool: str | None,
    push: tuple[str, ...],
    labels: tuple[str, ...],
    marks: tuple[str, ...],
    pod: str | None,
    now: str | None,
    age: str | None,
    **rest: Any,
) -> specs.CrossingSpec:
    if len(words) != 2:
        raise UsageError("expected METHOD URL, connect HOST:PORT or resolve NAME")
    kind = words[0].lower()
    fields: dict[str, tuple[str, ...]] = {}
    for name, colon, value in (header.partition(":") for header in headers):
        if not colon:
            raise UsageError("--header: expected NAME: VALUE")
        name = checked("--header", values.header_name, name)
        fields[name] = (*fields.get(name, ()), value.strip())
    try:
        data = Path(body[1:]).read_bytes() if body and body.startswith("@") else body and os.fsencode(body)
    except OSError as error:
        raise UsageError(f"--body: cannot read {error.filename}: {error.strerror}") from None
    rest |= {kind: words[1]} if kind in ("connect", "resolve") else {"request": " ".join(words)}
    return specs.CrossingSpec(
        **rest,
        headers=fields,
        body=data,
        mcp=specs.McpCall(tool=tool) if tool else None,
        push=push or None,
        age=None if age is None else checked("--age", values.duration, age),
        labels=parse_labels(labels),
        marks=parse_marks(marks),
        pod=None if pod is None else _pod(pod),
        now=None if now is None else checked("--now", specs.moment, now),
    )


def _pod(text: str) -> Pod:
    parts = text.split("/")
    if len(parts) not in (2, 3) or not all(parts):
        raise UsageError(f"--pod: expected NAMESPACE/NAME or NAMESPACE/NAME/ACCOUNT, found '{text}'")
    return Pod(*parts)


def _recorded(log: Path | None, state: StateDir, *, by_sandbox: bool, by_time: bool) -> list[RecordedCrossing]:
    path, damaged = log or state.audit, list[int]()
    try:
        with_archives = log is None and state.archives_of(path)
        records = (
            read_all(state, path, lambda _, line: damaged.append(line))
            if with_archives
            else read_records(path, damaged.append)
        )
        found, unreadable = recorded_crossings(records, by_sandbox=by_sandbox, by_time=by_time)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if skipped := len(damaged) + unreadable:
        note = f"{path}: skipped {counted(skipped, 'line')}, damaged or of another format"
        if not found:
            raise UsageError(note)
        warn(note)
    return found


def _outcome_fields(outcome: Outcome) -> dict[str, object]:
    verdict = outcome.verdict
    return {
        "decision": verdict.decision,
        "rules": verdict.rules,
        "reason": verdict.reason,
        "credential": None if verdict.decision == "deny" else verdict.credential,
        "severity": verdict.severity,
        "would": "deny" if verdict.waived else None,
        "lane": outcome.lane,
        "sets_marks": verdict.marks,
    }
