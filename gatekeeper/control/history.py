"""What a sandbox did just before it asked for an approval."""

import os
from contextlib import suppress

import msgspec

from gatekeeper import limits
from gatekeeper.linux.files import Descriptor
from gatekeeper.policy.names import join_authority
from gatekeeper.text import clipped

_CROSSINGS = 15
_SEARCHED_BYTES = 4 * limits.MIB


def recent_crossings(audit: Descriptor, sandbox: str) -> list[str]:
    """Oldest first, from the end of the audit file."""
    size = os.fstat(audit.fileno()).st_size
    data = os.pread(audit.fileno(), min(size, _SEARCHED_BYTES), max(0, size - _SEARCHED_BYTES))
    mark, end = f'"sandbox":"{sandbox}","user"'.encode(), len(data)
    found: list[str] = []
    while len(found) < _CROSSINGS and (position := data.rfind(mark, 0, end)) != -1:
        end = data.rfind(b"\n", 0, position) + 1
        with suppress(msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
            record = msgspec.json.decode(data[end : data.find(b"\n", position)])
            if record["sandbox"] == sandbox:
                where = join_authority(record["host"], None if record["port"] in (53, 80, 443) else record["port"])
                what = f"{record.get('method') or record['kind']} {where}{record.get('path', '')}"
                found.append(f"{record['time'][11:19]} {record['decision']} {clipped(what, 200)}")
    return found[::-1]
