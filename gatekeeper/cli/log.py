"""`log`: printing, summing up and verifying the records."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec

from gatekeeper.audit import chain, checking, checkpoint, copies, ocsf, proving
from gatekeeper.audit.files import read_key
from gatekeeper.audit.reader import Wanted, batches, last_started
from gatekeeper.audit.selection import SEVERITIES, Filter, Record, summary_of
from gatekeeper.audit.signing import read_signing_key
from gatekeeper.audit.spending import Spending
from gatekeeper.audit.writer import encoded
from gatekeeper.cli import options
from gatekeeper.cli.options import checked, parse_labels, print_json, say, warn
from gatekeeper.cli.proof_text import proof_fields, proof_lines
from gatekeeper.cli.record_text import describe, spending_lines, summary_lines
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.core.text import counted, printable
from gatekeeper.policy import rule_values, values
from gatekeeper.policy.patterns.globs import LABEL
from gatekeeper.policy.patterns.hosts import canonical_pattern

_DECISIONS = click.Choice(["allow", "ask", "deny"], case_sensitive=False)
_FORMATS = click.Choice(["text", "json", "ocsf"], case_sensitive=False)
_PARTLY_PROVEN = 3


@click.group(invoke_without_command=True)
@click.option("--violations", is_flag=True, help="Only violations.")
@click.option("--sandbox", "sandboxes", multiple=True, metavar="ID", help="Only those whose id starts so.")
@click.option("--label", "labels", multiple=True, metavar="K=V", help="Only sandboxes with all these labels.")
@click.option("--principal", "principals", multiple=True, metavar="NAME", help="Only sandboxes of this principal.")
@click.option("--pod", "pods", multiple=True, metavar="NAMESPACE[/NAME]", help="Only this pod, or a namespace's.")
@click.option("--host", "hosts", multiple=True, metavar="HOST", help="Only this host, wildcard or range.")
@click.option("--decision", "decisions", multiple=True, type=_DECISIONS, help="Only this verdict.")
@click.option("--rule", "rules", multiple=True, metavar="NAME", help="Only what this rule decided.")
@click.option("--credential", "credentials", multiple=True, metavar="NAME", help="Only crossings with this credential.")
@click.option("--method", "methods", multiple=True, metavar="METHOD", help="Only requests with this method.")
@click.option("--path", "paths", multiple=True, metavar="PATTERN", help="Only these paths, as in a rule: /repos/**.")
@click.option(
    "--status", "statuses", multiple=True, metavar="CODE", help="Only allowed requests answered so: 404, 5xx."
)
@click.option("--approver", "approvers", multiple=True, metavar="NAME", help="Only what this person decided.")
@click.option("--severity", type=click.Choice(SEVERITIES, False), help="Only violations this grave or graver.")
@click.option("--since", metavar="TIME", help="From a date, a time, or as long ago as 10m. UTC unless it says.")
@click.option("--until", metavar="TIME", help="Up to one.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new records until interrupted.")
@click.option("--format", "form", type=_FORMATS, help="How to print each record. Default: text.")
@options.json_and_state
def log(violations: bool, follow: bool, form: str | None, as_json: bool, state: StateDir, **filters: Any) -> None:
    """Print the records of every run in the state directory, oldest first, rotated files included."""
    context = click.get_current_context()
    if context.invoked_subcommand is not None:
        context.obj = str(state.path)
        return
    filters["labels"] = parse_labels(filters["labels"])
    if as_json and form == "text":
        raise UsageError("--json and --format text contradict each other")
    for name, flag, convert in (
        ("hosts", "--host", canonical_pattern),
        ("methods", "--method", values.method),
        ("paths", "--path", _path),
        ("statuses", "--status", _status),
    ):
        filters[name] = tuple(checked(flag, convert, text) for text in filters[name])
    for name in ("since", "until"):
        if text := filters.pop(name):
            filters[name] = checked(f"--{name}", _moment, text)
    wanted = Filter(**filters)
    path, narrowed = state.violations if violations else state.audit, Wanted(wanted.since, wanted.sandboxes)
    with suppress(KeyboardInterrupt):
        for records in wanted.select(_batches(state, path, narrowed, follow=follow)):
            if form == "ocsf":
                lines = [_as_json(ocsf.event_of(record)) for record in records]
            elif as_json or form == "json":
                lines = list(map(_as_json, records))
            else:
                lines = [printable(describe(record)) for record in records if record.get("kind") != checkpoint.KIND]
            if lines:
                click.echo("\n".join(lines), color=True)  # there are no escapes to strip


def _as_json(record: Record) -> str:
    """As `print_json` has it, and several times as fast."""
    return msgspec.json.format(encoded(record), indent=0).decode()


@log.command()
@click.argument("run", default="")
@click.option(
    "--spending", is_flag=True, help="Only what models cost, by principal and model. By default, of all runs."
)
@click.option("--since", metavar="TIME", help="With --spending: from a date, a time, or as long ago as 7d.")
@options.json_and_state
def summary(run: str, spending: bool, since: str | None, as_json: bool, state: StateDir) -> None:
    """Say what a run reached, with which credentials, on whose approval. By default, the latest run."""
    if spending:
        spent = Spending()
        moment = "" if since is None else checked("--since", _moment, since)
        for batch in Filter((run,), since=moment).select(_batches(state, state.audit, Wanted(moment, (run,), "usage"))):
            for record in batch:
                if record.get("kind") == "usage":
                    spent.add(record)
        rows = spent.rows()
        click.echo(json.dumps({"spent": rows}) if as_json else "\n".join(map(printable, spending_lines(rows))))
        return
    if since is not None:
        raise UsageError("--since is for --spending")
    with _reading(state, state.audit):
        start = run or last_started(state)
    found: dict[str, None] = {}
    made = summary_of(_of_first(state, start, found) if start else ())
    if len(found) != 1:
        raise GatekeeperError(f"{counted(len(found), 'run')} in the records have an id that starts with '{run}'")
    click.echo(json.dumps(made) if as_json else "\n".join(map(printable, summary_lines(made))))


def _of_first(state: StateDir, start: str, found: dict[str, None]) -> Iterator[Record]:
    """The records of the first sandbox whose id starts so. `found` is given the ids of all such."""
    for batch in _batches(state, state.audit, Wanted(sandboxes=(start,))):
        for record in batch:
            if isinstance(sandbox := record.get("sandbox"), str) and sandbox.startswith(start):
                found[sandbox] = None
                if len(found) == 1:
                    yield record


@log.command("key")
@options.json_and_state
def print_key(as_json: bool, state: StateDir) -> None:
    """Print the public key that checks a copy of the records. It cannot sign."""
    state.check_format()
    try:
        key = checkpoint.public_key_of(read_signing_key(state))
    except FileNotFoundError:
        raise GatekeeperError(f"{state.path} has no signing key yet: the next `serve` or `run` makes it") from None
    except OSError as error:
        raise state.unusable(error) from None
    click.echo(json.dumps({"key": key}) if as_json else key)


@log.command()
@click.argument("copy", nargs=-1, type=options.FILE)
@click.option("--public-key", "public_keys", multiple=True, metavar="KEY", help="From `log key`, or a file of them.")
@click.option("--any-order", is_flag=True, help="Take the lines of COPY in the order of their numbers.")
@click.option("--expect", multiple=True, metavar="SEQ:MAC", help="A record noted earlier, which must still be there.")
@click.option("--key", metavar="FILE", type=click.Path(path_type=Path), help="The records' key, if kept elsewhere.")
@options.json_and_state
def verify(
    copy: Sequence[Path],
    public_keys: Sequence[str],
    any_order: bool,
    expect: Sequence[str],
    key: Path | None,
    as_json: bool,
    state: StateDir,
) -> None:
    """Check that no line was altered, removed or reordered. Exits 1, naming the first, if one was.

    With COPY (`-` for standard input), check those files against --public-key, with no state directory. Exits 3 if
    nothing is out of place but a part is not proven.
    """
    if copy and (key or not public_keys):
        raise UsageError("a copy is checked with --public-key, which `gatekeeper log key` prints on its host")
    if not copy and (public_keys or any_order):
        raise UsageError("--public-key and --any-order are for a copy: name its files, or - for standard input")
    expected = list(map(_link, expect))
    try:
        if copy:
            _verify_copy(copy, _public_keys(public_keys), expected, any_order=any_order, as_json=as_json)
        else:
            _verify_state(state, key or state.records_key, expected, as_json=as_json)
    except checking.Broken as broken:
        if as_json:
            print_json({"ok": False, "file": str(broken.line.path), "line": broken.line.number, "kind": broken.kind})
        else:
            say(str(broken))
        sys.exit(1)


def _verify_copy(
    paths: Sequence[Path], keys: list[str], expected: list[chain.Link], *, any_order: bool, as_json: bool
) -> None:
    proof = proving.prove(_copied(paths), keys, expected, any_order=any_order)
    if as_json:
        print_json(proof_fields(proof))
    else:
        say(*proof_lines(proof))
    if not proof.is_whole:
        sys.exit(_PARTLY_PROVEN if proof.has_proven else 1)


def _copied(paths: Sequence[Path]) -> Iterator[copies.Copied]:
    for path in paths:
        try:
            with os.fdopen(os.dup(0), "rb") if str(path) == "-" else path.open("rb") as file:
                yield from copies.read_copy(path, file)
        except OSError as error:
            raise GatekeeperError(f"cannot read {path}: {error.strerror}") from None


def _public_keys(given: Sequence[str]) -> list[str]:
    keys = []
    for each in given:
        try:
            text = each.strip() if ":" in each and not os.access(each, os.F_OK) else _text_of(Path(each))
        except OSError as error:
            raise UsageError(f"--public-key: cannot read {each}: {error.strerror}") from None
        found = checked("--public-key", checkpoint.public_keys_in, text)
        if not found:
            raise UsageError(f"--public-key: {each} has no key")
        keys += found
    return list(dict.fromkeys(keys))


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        return copies.as_text(file).read()


def _verify_state(state: StateDir, key: Path, expected: list[chain.Link], *, as_json: bool) -> None:
    state.check_format()
    try:
        found = checking.check(state, read_key(key), expected)
    except FileNotFoundError as error:
        raise GatekeeperError(f"cannot check the records: {error.filename} is missing") from None
    except OSError as error:
        raise state.unusable(error) from None
    count = found.last.seq - found.first + 1
    if as_json:
        counts = {"torn": found.torn, "missing": found.missing}
        print_json({"ok": True, "records": count, "first": found.first, "last": str(found.last), **counts})
    else:
        torn = f"; {counted(found.torn, 'line')} cut short by a full disk or a crash" if found.torn else ""
        gaps = f"incomplete: {counted(found.missing, 'record')} could not be written. The rest is unchanged"
        click.echo(f"{gaps if found.missing else 'intact'}: {counted(count, 'record')}, through {found.last}{torn}")


def _batches(state: StateDir, path: Path, wanted: Wanted, *, follow: bool = False) -> Iterator[list[Record]]:
    def damaged(file: Path, line: int) -> None:
        warn(f"{file}:{line}: this line is damaged")

    with _reading(state, None if follow else path):
        yield from batches(state, path, damaged, wanted, follow=follow)


@contextmanager
def _reading(state: StateDir, needed: Path | None) -> Iterator[None]:
    state.check_format()
    try:
        if needed and not needed.exists() and not state.archives_of(needed):
            raise GatekeeperError(f"there are no records in {state.path}: nothing has run there")
        yield
    except OSError as error:
        raise state.unusable(error) from None


def _path(text: str) -> str:
    if LABEL.search(text):
        raise ValueError("a label cannot stand in a path here: write its value, and use --label")
    return rule_values.path_glob(text)


def _status(text: str) -> str:
    if not re.fullmatch("[1-9]([0-9]{2}|xx)", text.lower()):
        raise ValueError(f"'{text}' is not a status such as 404 or 5xx")
    return text.lower()


def _moment(text: str) -> str:
    try:
        moment = datetime.fromtimestamp(time.time() - values.duration(text.removesuffix(" ago")), UTC)
    except (ValueError, OverflowError, OSError) as error:
        try:
            moment = datetime.fromisoformat(text.upper())
            moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
        except (ValueError, OverflowError):
            cause = "" if re.search("[-/:]", text) else f": {error}"
            raise ValueError(f"'{text}' is not a time such as 2027-03-31, 2027-03-31T18:00 or 10m{cause}") from None
    return moment.isoformat(timespec="milliseconds")[:23]


def _link(text: str) -> chain.Link:
    if (match := re.fullmatch(r"([0-9]{1,19}):([0-9a-f]{32})", text)) is None:
        raise UsageError("--expect: give a record's `seq` and `mac`, joined by a colon, as `log verify` prints them")
    return chain.Link(int(match[1]), match[2].encode())
