"""The CPU time that filtering a large index takes, and the longest stretch in which no other sandbox can run.

Run it with: python -m bench.indexes
"""

import json
import time
from collections.abc import Callable, Iterator
from statistics import median

from gatekeeper.core import limits
from gatekeeper.core.pacing import PACER
from gatekeeper.policy.packages import npm_index, python_index
from gatekeeper.policy.packages.documents import Index, in_chunks

_DATES = ("2020-01-01T00:00:00Z", "2030-01-01T00:00:00Z")
_CUTOFF = 1.8e9
_RUNS = 3

type _Read = Callable[[bytearray], Index]


def npm_document(versions: int, dependencies: int) -> bytes:
    manifest = {"dependencies": {f"@scope/dependency-{n}": "^1.22.333" for n in range(dependencies)}}
    times = {f"1.{n}.0": _DATES[n > versions - 10] for n in range(versions)}
    listed = dict.fromkeys(times, manifest)
    return json.dumps({"dist-tags": {"latest": f"1.{versions - 1}.0"}, "versions": listed, "time": times}).encode()


def _files(count: int) -> Iterator[tuple[str, str]]:
    for n in range(count):
        yield f"https://files.test/{n:064x}/a-1.{n // 50}-cp{n % 50}-none-any.whl", _DATES[n > count - 100]


def _python_json(count: int) -> bytes:
    files = [{"url": url, "upload-time": date, "hashes": {"sha256": "0" * 64}} for url, date in _files(count)]
    return json.dumps({"files": files, "versions": [f"1.{n}" for n in range(count // 50)]}).encode()


def _python_html(count: int) -> bytes:
    return "".join(f'<a href="{url}" data-upload-time="{date}">a</a>' for url, date in _files(count)).encode()


class _Stopwatch:
    """Times the stretches between pauses."""

    def __init__(self) -> None:
        self.began = self.last = time.process_time()
        self.longest = 0.0

    def pause(self) -> None:
        now = time.process_time()
        self.longest, self.last = max(self.longest, now - self.last), now

    def aside[T](self, call: Callable[[], T], least_bytes: int) -> T:
        return call()


def _timed(read: _Read, data: bytearray) -> tuple[float, float]:
    PACER.set(watch := _Stopwatch())
    rewritten = read(data).rewritten(lambda date: (date or 0) < _CUTOFF, python_index.ACCEPT.decode())
    for _ in in_chunks(rewritten.pieces, limits.STREAM_BUFFER_BYTES // 4):
        watch.pause()
    return watch.last - watch.began, watch.longest


def main() -> None:
    cases: list[tuple[str, _Read, bytes]] = [
        ("npm, 3,000 versions", npm_index.read, npm_document(3000, 100)),
        ("npm, 10,000 versions", npm_index.read, npm_document(10_000, 340)),
        ("Python JSON, 10,000 files", python_index.read, _python_json(10_000)),
        ("Python HTML, 10,000 files", python_index.read, _python_html(10_000)),
    ]
    for name, read, data in cases:
        total, longest = map(median, zip(*(_timed(read, bytearray(data)) for _ in range(_RUNS)), strict=True))
        print(f"{name}: {len(data) / limits.MIB:.0f} MiB, {total * 1000:.0f} ms, longest step {longest * 1000:.0f} ms")


if __name__ == "__main__":
    main()
