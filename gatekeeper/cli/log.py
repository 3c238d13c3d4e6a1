import shlex
from typing import Any

import click

from gatekeeper.cli.options import json_option, print_json, state_option
from gatekeeper.errors import GatekeeperError
from gatekeeper.policy.names import join_authority
from gatekeeper.records.reader import read_records
from gatekeeper.state import StateDir
from gatekeeper.text import printable


@click.command()
@click.option("--violations", is_flag=True, help="Only violations.")
@json_option
@state_option
def log(violations: bool, as_json: bool, state: StateDir) -> None:
    """Print the records of every run in the state directory, oldest first."""
    path = state.violations if violations else state.audit

    def warn(line: int) -> None:
        click.echo(f"gatekeeper: {path}:{line}: this line is damaged", err=True)

    state.check_format()
    try:
        for record in read_records(path, warn):
            if as_json:
                print_json(record)
            else:
                click.echo(printable(describe(record)))
    except FileNotFoundError:
        raise GatekeeperError(f"there are no records in {state.path}: nothing has run there") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise state.unusable(error) from None


def describe(record: dict[str, Any]) -> str:
    field = record.get
    start = f"{field('time')} {str(field('sandbox'))[:8]}"
    if "decision" not in record:
        return f"{start} {field('kind')!s:<5} {_event(record)}"
    where = join_authority(str(field("host")), None if field("kind") == "dns" else field("port"))
    if "bytes_sent" in record:
        outcome = [
            field("status"),
            f"{field('bytes_sent')} bytes out",
            f"{field('bytes_received')} in",
            field("error"),
        ]
        return f"{start} done  {field('kind')!s:<4} {where}: {', '.join(str(part) for part in outcome if part)}"
    what = f"{field('method')} {where}{field('path')}" if "method" in record else where
    notes = [f"{name}={record[name]}" for name in ("credential", "approval", "severity", "count") if name in record]
    return " ".join([f"{start} {field('decision')!s:<5} {field('kind')!s:<4} {what}: {field('reason')}", *notes])


def _event(record: dict[str, Any]) -> str:
    match record:
        case {"kind": "start", "command": list(command)}:
            return f"{shlex.join(map(str, command))} (for {record.get('principal')})"
        case {"kind": "end", "exit_status": status}:
            return "released" if status is None else f"exit status {status}"
        case {"kind": "approval", "approval": approval, "state": state, "approver": approver}:
            what = f"may not be decided by {approver}" if state == "refused" else f"{state} by {approver}"
            scope = " for the whole host" if record.get("standing") else ""
            note = f": {record['note']}" if "note" in record else ""
            return f"{approval} {what}{scope}, via {record.get('channel') or record.get('via')}{note}"
    return str(record.get("name", ""))
