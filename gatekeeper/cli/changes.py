import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import click

from gatekeeper.approval import timestamp
from gatekeeper.changes import applying, diff, model
from gatekeeper.changes.location import store_folder
from gatekeeper.changes.reading import Trees
from gatekeeper.changes.store import Run, Store
from gatekeeper.cli.options import json_option, print_json, state_option, warn
from gatekeeper.errors import GatekeeperError, UsageError
from gatekeeper.linux import namespaces
from gatekeeper.state import StateDir
from gatekeeper.text import counted, printable

_run_argument = click.argument("run_id", metavar="[RUN]", required=False)


@click.group()
def changes() -> None:
    """Read, apply or discard what `run --review` wrote. RUN is a run's id or its start; by default the latest."""


@changes.command("list")
@json_option
@state_option
def list_runs(as_json: bool, state: StateDir) -> None:
    """List the runs whose changes are waiting, oldest first."""
    with _opened(state) as store:
        runs, problems = store.runs()
        rows = [_summary(run) for run in runs]
    for problem in problems:
        warn(problem)
    if as_json:
        print_json(rows)
    for row in [] if as_json else rows:
        click.echo(printable(f"{row['id']} {row['started']} {row['state']:<7} {row['workspace']}"))


@changes.command()
@_run_argument
@json_option
@state_option
def show(run_id: str | None, as_json: bool, state: StateDir) -> None:
    """Print a run's changes, and flag those that could run code."""
    with _opened(state) as store:
        run = store.find(run_id)
        summary, trees = _summary(run), Trees(run, state.path)
        entries = diff.entries(trees, trees.changes())
    if as_json:
        print_json(summary | {"changes": [asdict(entry) for entry in entries]})
        return
    counts = f"{counted(len(entries), 'change')}, {sum(bool(entry.flags) for entry in entries)} flagged"
    going = " (still going)" if summary["state"] == "running" else ""
    click.echo(printable(f"run {run.facts.id}{going} in {run.facts.workspace}: {counts}"))
    for line in diff.text(entries):
        click.echo(line)


@changes.command()
@_run_argument
@click.option("--skip", multiple=True, metavar="PATH", help="Leave this file or folder as it is. May be repeated.")
@json_option
@state_option
def apply(run_id: str | None, skip: Sequence[str], as_json: bool, state: StateDir) -> None:
    """Write a run's changes to its workspace. With any conflict, write none."""
    with _opened(state) as store, (run := store.find(run_id)).held():
        trees = Trees(run, state.path)
        found = trees.changes()
        skipped = [_skipped(path, run, found) for path in skip]
        left_out = [change for change in found if change.left_out]
        chosen = model.without(found, [*skipped, *(change.path for change in left_out)])
        conflicts = [change for change in chosen if change.conflict]
        applied = [] if conflicts else chosen
        if applied:
            applying.apply(trees, applied)
        kept = len(found) - len(applied) - sum(change.kind == "special" for change in left_out)
        if not kept:
            run.remove()
    if as_json:
        groups = {"applied": applied, "conflicts": conflicts, "left_out": left_out}
        paths = {name: [change.path for change in group] for name, group in groups.items()}
        print_json({"id": run.facts.id, **paths, "kept": kept})
    else:
        for change in conflicts or left_out:
            click.echo(diff.headline(diff.entry_of(change)))
    if conflicts:
        raise GatekeeperError(
            f"{counted(len(conflicts), 'conflict')}, so nothing was applied. Keep the host's version with "
            f"--skip PATH. The sandbox's files are in {run.upper}."
        )
    if not as_json:
        rest = f"; {kept} kept until `changes discard {run.facts.id}`" if kept else ""
        click.echo(printable(f"applied {counted(len(applied), 'change')} to {run.facts.workspace}{rest}"))


@changes.command()
@_run_argument
@json_option
@state_option
def discard(run_id: str | None, as_json: bool, state: StateDir) -> None:
    """Drop a run's changes."""
    with _opened(state) as store, (run := store.find(run_id)).held():
        run.remove()
    if as_json:
        print_json({"id": run.facts.id, "discarded": True})
    else:
        click.echo(f"discarded the changes of run {run.facts.id}")


@contextmanager
def _opened(state: StateDir) -> Iterator[Store]:
    state.check_path()
    folder = store_folder(state)
    with suppress(OSError):
        # In a user namespace, the modes that a sandbox gave its user's files do not bind that user.
        namespaces.unshare(0)
    try:
        yield Store(folder)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise GatekeeperError(f"{printable(str(cause))}. The changes are still kept in {folder}.") from None


def _summary(run: Run) -> dict[str, Any]:
    return {
        "id": run.facts.id,
        "started": timestamp(run.facts.started),
        "state": "running" if run.is_in_use() else "empty" if run.is_empty() else "waiting",
        "workspace": run.facts.workspace,
    }


def _skipped(text: str, run: Run, found: Sequence[model.Change]) -> str:
    path = os.path.normpath(text).removeprefix(f"{run.facts.workspace}/")
    if not any(model.within(change.path, path) for change in found):
        raise UsageError(f"--skip: the run changed nothing at '{text}'; give a path as `changes show` prints it")
    return path
