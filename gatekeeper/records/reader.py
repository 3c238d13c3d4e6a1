"""Reading a record file back."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Inside a JSON string a quote is escaped, so these bytes can only begin a record.
_RECORD_START = b'{"format":1,'


def read_records(path: Path, on_damage: Callable[[int], None]) -> Iterator[dict[str, Any]]:
    """Each record, in order. `on_damage` is given the number of each line that is not wholly a record."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            record = _parse(line)
            if record is None and line.strip():
                on_damage(number)
                # A write cut short by a full disk leaves the next record on the same line.
                record = _parse(line[line.rfind(_RECORD_START) :])
            if record is not None:
                yield record


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
