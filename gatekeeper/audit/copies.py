"""Reading a copy of the records, in the forms that `log` and a log store give it."""

import codecs
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gatekeeper.audit import archive, chain, ocsf
from gatekeeper.audit.checking import Broken, Line
from gatekeeper.audit.writer import encoded
from gatekeeper.core.errors import GatekeeperError

_SYSLOG_HEADER = re.compile(r'(?:[0-9]+ )?<[0-9]{1,3}>1 .*?(?=\{")')
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")
_NOT_A_RECORD = "this line is not a record. A copy has one record on each line, as `jq -c` prints them, and no more"
_NOT_AS_WRITTEN = (
    "this record does not begin with `format` and `id` and end with `seq` and `mac`. "
    "If a log store sorted its fields or added to them, take the raw lines from it"
)


class Copied(NamedTuple):
    """A record in a copy. `place.text` is its line as it was first written; None is a line that was cut short."""

    place: Line
    record: dict[str, Any] | None
    is_wrapped: bool = False  # in OTLP or syslog, whose own fields nobody signed


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """PowerShell's `>` writes UTF-16."""
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="replace")


def read_copy(path: Path, file: io.BufferedReader) -> Iterator[Copied]:
    """The records in a file, in its order. Raises Broken for a line that holds anything else."""
    if (file := archive.plain(path, file)).peek(8).startswith(_PACKED):
        raise GatekeeperError(f"{path} is compressed. Unpack it, or pipe it in and give `-` as its name.")
    for number, whole in enumerate(as_text(file), start=1):
        if not (text := whole.lstrip("\ufeff").strip()):  # joined files have a mark each
            continue
        place, header = Line(path, number, b""), _SYSLOG_HEADER.match(text)
        try:
            value = _parsed(text[header.end() :] if header else text)
        except (ValueError, RecursionError):
            if not _is_torn(text, has_line_break=whole.endswith("\n")):
                raise Broken(place, "altered", _NOT_A_RECORD) from None
            yield Copied(place, None)
            continue
        try:
            is_otlp = isinstance(value, dict) and "resourceLogs" in value
            for each in _bodies(value) if is_otlp else value if isinstance(value, list) else [value]:
                record = _record_in(each, place)
                yield Copied(Line(path, number, _line_of(record, place)), record, is_otlp or header is not None)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise Broken(place, "altered", _NOT_A_RECORD) from None


def _once_each(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated field, of which a reader might see the value that is not checked."""
    found = dict(fields)
    if len(found) != len(fields):
        raise ValueError("a field is repeated")
    return found


def _finite(text: str) -> float:
    """Refuses what would be written back as null."""
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


_parsed = json.JSONDecoder(object_pairs_hook=_once_each, parse_float=_finite, parse_constant=_finite).decode


def _is_torn(text: str, *, has_line_break: bool) -> bool:
    if has_line_break:
        return text.endswith(chain.END_OF_TORN.decode().strip())
    return text.startswith("{") and not text.endswith('"}')


def _bodies(request: dict[str, Any]) -> Iterator[Any]:
    """The records in a line of OTLP's JSON encoding."""
    scopes = [scope for resource in request["resourceLogs"] for scope in resource.get("scopeLogs", ())]
    entries = [entry for scope in scopes for entry in scope.get("logRecords", ())]
    if len(request) > 1 or not entries:
        raise ValueError("a reader might take this line for a record, and nothing would have checked it")
    for entry in entries:
        originals = [each["value"] for each in entry.get("attributes", ()) if each["key"] == "log.record.original"]
        yield _parsed((entry["body"] if "stringValue" in entry["body"] else dict(*originals))["stringValue"])


def _record_in(value: dict[str, Any], place: Line) -> dict[str, Any]:
    if "class_uid" not in value.keys():  # noqa: SIM118 - only an object may pass
        return value
    record: dict[str, Any] = _parsed(value["raw_data"])
    made = ocsf.event_of(record)
    if changed := sorted(name for name in made.keys() | value.keys() if _differs(name, made, value)):
        raise Broken(place, "altered", f"this OCSF event differs from its `raw_data` in {', '.join(changed)}")
    return record


def _differs(name: str, made: dict[str, Any], found: dict[str, Any]) -> bool:
    return name not in made or name not in found or made[name] != found[name]


def _line_of(record: dict[str, Any], place: Line) -> bytes:
    if record.get("kind") == "unexported":
        raise Broken(place, "removed", f"this note says that the log store refused record {record.get('refused')}")
    line = encoded(record) + b"\n"
    if chain.link_of(line) is None or chain.writer_in(line) is None:
        raise Broken(place, "altered", _NOT_AS_WRITTEN if "seq" in record else _NOT_A_RECORD)
    return line
