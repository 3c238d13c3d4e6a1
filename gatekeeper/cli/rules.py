import sys
import time
from pathlib import Path

import click

from gatekeeper.cli.options import config_option, json_option, print_json, state_option
from gatekeeper.config.load import assemble, load
from gatekeeper.errors import UsageError
from gatekeeper.policy.judge import Policy
from gatekeeper.review import expectations, suites
from gatekeeper.review.junit import as_junit
from gatekeeper.review.probes import Bench, Outcome
from gatekeeper.state import StateDir
from gatekeeper.text import counted, printable

_FILE = click.Path(path_type=Path, readable=False)
_FORMAT = 1  # of what --json prints


@click.group()
def rules() -> None:
    """Work with a configuration, without a daemon."""


@rules.command()
@config_option(required=True)
@state_option
def check(config_file: Path, state: StateDir) -> None:
    """Check a configuration. Needs no root, and does not read its secrets or CA files."""
    config = load(config_file, check_sources=False)
    counts = f"{counted(len(config.rules), 'rule')}, {counted(len(config.credentials), 'credential')}"
    click.echo(f"valid: {counts}, policy {Policy(config).digest}")


@rules.command()
@config_option(required=False)
@click.argument("paths", metavar="[TESTFILE|FOLDER]...", nargs=-1, type=_FILE)
@click.option("--junit", metavar="FILE", type=_FILE, help="Also write the results as JUnit XML.")
@click.option("--fail-on-untested", is_flag=True, help="Exit 1 if some rule decides no test.")
@json_option
@state_option
def test(
    config_file: Path | None,
    paths: tuple[Path, ...],
    junit: Path | None,
    fail_on_untested: bool,
    as_json: bool,
    state: StateDir,
) -> None:
    """Compare verdicts with those expected. By default, runs the NAME.test.yaml beside each file of rules."""
    files, main = suites.under(paths), {}
    if config_file is not None:
        assembly = assemble(config_file, check_sources=False)
        files, main = files or suites.beside(assembly.files), {config_file: Bench(Policy(assembly.config))}
    if not files:
        cure = f"write {config_file.with_suffix('.test.yaml')}" if config_file else "give -c FILE"
        raise UsageError(f"there are no tests to run; {cure}, or name a test file")
    now = time.time()
    results = [expectations.result_of(case) for file in files for case in suites.read_cases(file, main, now)]
    untested = expectations.untested(results, main)
    failed = [result for result in results if result.failure]
    if junit is not None:
        try:
            junit.write_bytes(as_junit(results))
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
            _say(f"{result.case.file}:{result.case.line}: FAILED {result.name}: {result.failure}")
        for file, name in untested:
            _say(f"{file}: untested rule: {name}")
        _say(f"{len(results) - len(failed)} passed, {len(failed)} failed, {counted(len(untested), 'untested rule')}")
    sys.exit(1 if failed or (fail_on_untested and untested) else 0)


def _say(line: str) -> None:
    click.echo(printable(line))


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
    }
