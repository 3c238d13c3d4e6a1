"""Records, as a terminal shows them."""

import shlex
from collections.abc import Iterator
from typing import Any

from gatekeeper.audit.selection import pod_name
from gatekeeper.core.text import counted, dollars, inexact_calls_note
from gatekeeper.policy.alert import with_sudo
from gatekeeper.policy.names import join_authority

_SHOWN_REFUSALS = 20
_SHOWN_PATHS = 5
_NOTED = ("database", "role", "credential", "approval", "severity", "count", "sudo_user")


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    labels = "".join(f" {key}={value}" for key, value in (summary.get("labels") or {}).items())
    launcher = f"{summary.get('user')}{_sudo(summary)}"
    yield f"sandbox {summary.get('sandbox')} for {summary.get('principal')} (as {launcher}){labels}"
    if isinstance(pod := summary.get("pod"), dict):
        yield f"pod     {pod_name(pod)}"
    if summary.get("marks"):
        yield f"marks   {', '.join(summary['marks'])}"
    yield f"started {summary.get('started')}: {shlex.join(map(str, summary.get('command') or ()))}"
    for act in summary.get("acts", ()):
        yield f"{act['kind']:<7} {act.get('time')}: {_event(act)}"
    status = "" if summary["exit_status"] is None else f", with exit status {summary['exit_status']}"
    yield f"ended   {summary['ended']}{status}" if summary["ended"] else "no end is recorded"
    yield "reached:" if summary["reached"] else "reached nothing"
    for entry in summary["reached"]:
        failed = f" ({entry['failed']} failed)" if entry["failed"] else ""
        crossings = counted(entry["crossings"], "crossing") + failed
        amounts = f"{crossings}, {entry['bytes_sent']} bytes out, {entry['bytes_received']} in"
        notes = [
            f", {words} {', '.join(map(str, entry[key]))}"
            for words, key in (("with", "credentials"), ("approved by", "approvers"))
            if entry[key]
        ]
        yield f"  {entry['host']}: {amounts}{''.join(notes)}"
    if summary["packages"]:
        yield "packages downloaded:"
    for entry in summary["packages"]:
        yield f"  {entry['ecosystem']} {entry['name']} {entry['version']}"
    if summary["spent"]:
        yield from spending_lines(summary["spent"])
    if summary["approvals"]:
        yield "approvals:"
    for entry in summary["approvals"]:
        yield f"  {entry['id']} {entry['state']} by {entry['approver']}, under rule '{entry['rule']}'"
    for entry in summary["changes"]:
        yield f"changes {_changes(entry)}"
    if summary["refused"]:
        yield "refused:"
    for entry in summary["refused"][:_SHOWN_REFUSALS]:
        yield f"  {entry['host']}: {entry['reason']} ({entry['severity']}, {counted(entry['count'], 'time')})"
    if len(summary["refused"]) > _SHOWN_REFUSALS:
        yield f"  and {len(summary['refused']) - _SHOWN_REFUSALS} more"


def spending_lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    yield (
        f"spent {dollars(round(1e6 * sum(row['usd'] for row in rows)))}:" if rows else "no call to a model is recorded"
    )
    for row in rows:
        yield f"  {row['principal']}, {row['model']}: {counted(row['calls'], 'call')}, {_used(row)}"


def _used(row: dict[str, Any]) -> str:
    cost = f"{dollars(round(1e6 * row['usd']))}, " if isinstance(row.get("usd"), float) else ""
    note = inexact_calls_note(*(row.get(name, 0) + 0 for name in ("estimated", "incomplete", "unpriced")))
    return f"{cost}{row['input_tokens']:,} tokens in and {row['output_tokens']:,} out{note}"


def describe(record: dict[str, Any]) -> str:
    field = record.get
    start, kind = f"{field('time')} {str(field('sandbox') or '-')[:8].ljust(8)}", str(field("kind"))
    if "decision" not in record:
        return f"{start} {kind:<5} {_event(record)}"
    where = join_authority(str(field("host")), None if kind == "dns" else field("port"))
    if "bytes_sent" in record:
        status = f"{record['status']}, " if field("status") else ""
        seconds = f", {record['seconds']} s" if "seconds" in record else ""
        error = f", {record['error']}" if field("error") else ""
        sizes = f"{record['bytes_sent']} bytes out, {field('bytes_received')} in"
        return f"{start} done  {kind.ljust(4)} {where}: {status}{sizes}{seconds}{error}"
    what = f"{record['method']} {where}{field('path')}" if "method" in record else where
    text = f"{start} {str(record['decision']).ljust(5)} {kind.ljust(4)} {what}: {field('reason')}"
    for name in _NOTED:
        if name in record:
            text += f" {name}={record[name]}"
    if isinstance(marks := field("marks"), list):
        text += f" marks={','.join(map(str, marks))}"
    return text


def _event(record: dict[str, Any]) -> str:
    match record:
        case {"kind": "start", "command": list(command)}:
            return f"{shlex.join(map(str, command))} (for {record.get('principal')}{_sudo(record)})"
        case {"kind": "exec", "command": list(command), "by": by}:
            return f"{shlex.join(map(str, command))} (by {with_sudo(by, record.get('by_sudo_user'))})"
        case {"kind": "stop", "by": by}:
            return f"by {with_sudo(by, record.get('by_sudo_user'))}"
        case {"kind": "end", "by": by}:
            return f"released by {with_sudo(by, record.get('by_sudo_user'))}"
        case {"kind": "end", "exit_status": status}:
            return "released" if status is None else f"exit status {status}"
        case {"kind": "reload", "state": state, "by": by, "policy": policy}:
            flags = f" with {' '.join(map(str, record['flags']))}" if record.get("flags") else ""
            return f"{state}{flags}, at the request of {with_sudo(by, record.get('sudo_user'))}; the policy is {policy}"
        case {"kind": "mark", "added": list(added), "host": host}:
            return f"{', '.join(map(str, added))}, on reaching {host}"
        case {"kind": "usage", "model": model, "input_tokens": int(), "output_tokens": int()}:
            return f"{model}: {_used(record)}"
        case {"kind": "changes"}:
            return _changes(record)
        case {"kind": "gap", "count": int(count), "since": since, "note": note}:
            return f"{counted(count, 'record')} could not be written{f' since {since}' if since else ''}: {note}"
        case {"kind": "approval", "approval": approval, "state": state, "approver": approver}:
            what = f"may not be decided by {approver}" if state == "refused" else f"{state} by {approver}"
            scope = " for the whole host" if record.get("standing") else ""
            note = f": {record['note']}" if "note" in record else ""
            return f"{approval} {what}{scope}, via {record.get('channel') or record.get('via')}{note}"
    return str(record.get("name") or record.get("note") or record.get("file") or "")


def _sudo(record: dict[str, Any]) -> str:
    return f", sudo by {record['sudo_user']}" if "sudo_user" in record else ""


def _changes(event: dict[str, Any]) -> str:
    verb = "applied" if event.get("action") == "apply" else "discarded"
    by = with_sudo(str(event.get("by")), event.get("sudo_user"))
    text = f"{verb} by {by} in {event.get('workspace')}: {_paths(event.get('count'), event.get('paths'))}"
    return text + (f"; held back {_paths(event['held_count'], event.get('held'))}" if event.get("held_count") else "")


def _paths(count: object, paths: object) -> str:
    if not (isinstance(count, int) and isinstance(paths, list) and count):
        return "no paths"
    shown = [shlex.quote(str(path)) for path in paths[:_SHOWN_PATHS]]
    more = f" and {count - len(shown)} more" if count > len(shown) else ""
    return f"{counted(count, 'path')} ({', '.join(shown)}{more})"
