"""Holding three accounts against each other: what was sent, what was recorded and what was seen. No I/O."""

import re
from collections import Counter, deque

import h11

from tests.fuzz.streams import http2
from tests.fuzz.streams.generator import TAG, Stream
from tests.fuzz.streams.sites import Sighting, is_forbidden
from tests.lab.daemon import TOKEN

_RECORDED_CHARACTERS = 2048
_ORIGIN = re.compile(rb"(?i)https?://[^/?]*")


class Ledger:
    def __init__(self):
        self.tally = Counter()
        self._allowed = {}  # by id, each with its outcome once that is written
        self._seen = []
        self._recent = deque(maxlen=2)  # what a client sent before a reset may arrive during the next round

    def add(self, sightings: list[Sighting], records: list[dict]):
        """A crossing is recorded before it is sent, so read the records after the sightings."""
        self._seen += sightings
        for record in records:
            if record.get("decision") == "deny":
                self.tally["refused"] += record.get("count", 1)
            elif record["kind"] == "http" and record["decision"] == "allow":
                self._allowed.setdefault(record["id"], {}).update(record)

    def outstanding(self) -> list[str]:
        """What must still turn up before the accounts can be compared."""
        records = self._allowed.values()
        unseen = Counter(_recorded(r) for r in records if "status" in r) - Counter(map(_sighted, self._seen))
        return [
            *(f"no outcome was recorded for {_recorded(r)}" for r in records if "bytes_sent" not in r),
            *(f"recorded as answered, but no server saw it: {key}" for key in unseen),
        ]

    def close_round(self, replies: list[tuple[Stream, bytes]]) -> list[str]:
        """Every disagreement."""
        self._recent.append([_Reading(stream) for stream, _ in replies])
        problems = self.outstanding()
        for stream, reply in replies:
            problems += _unkept_promises(stream, reply)
            self.tally["HTTP/2 streams" if stream.is_http2 else "HTTP/1.1 streams"] += 1
            if stream.is_http2:
                self.tally["answered over HTTP/2"] += len(http2.answered_in(reply))
        unclaimed = {}
        for record in sorted(self._allowed.values(), key=lambda record: "status" not in record):
            unclaimed.setdefault(_recorded(record), []).append(record)
        for seen in sorted(self._seen, key=lambda seen: not seen.whole):
            problems += [f"{problem}: {_shown(seen)}" for problem in self._faults(seen, unclaimed)]
            self.tally[f"delivered to {seen.site.host}" if seen.whole else "cut short or rejected by a server"] += 1
        self._seen = []
        self._allowed = {r["id"]: r for records in unclaimed.values() for r in records if "status" not in r}
        return problems

    def _faults(self, seen, unclaimed):
        records = unclaimed.get(_sighted(seen), [])
        fitting = [r for r in records if not seen.whole or _length(r.get("bytes_sent"), seen)]
        if not records:
            yield "a server saw a request that no record allows"
        elif not fitting:
            yield f"the records give it another length, {[record.get('bytes_sent') for record in records]}"
        else:
            records.remove(fitting[0])
        if not seen.whole:
            return
        if seen.host != seen.site.host.encode():
            yield f"it came with the Host {seen.host}"
        if is_forbidden(seen):
            yield "as the server reads it, the rules forbid it"
        if (TOKEN.encode() in seen.authorization) != (seen.site.lane == "brokered"):
            yield "the credential is missing, or is where it should not be"
        readings = [reading for readings in self._recent for reading in readings if reading.site == seen.site]
        if any(tag in reading.barred for tag in TAG.findall(seen.target) for reading in readings):
            yield "it was written to be refused"
        if any(reading.claim(seen) for reading in readings):
            return
        if any(seen.target + b" HTTP/1." in reading.unread for reading in readings):
            self.tally["delivered from where h11 cannot read the stream"] += 1
        else:
            yield "no request with this method, target and body was sent"


class _Reading:
    """A stream as h11 reads it, as far as it can; or else its HTTP/2 frames."""

    def __init__(self, stream):
        self.site, self.barred = stream.site, stream.barred
        self.unread, self._requests = stream.data.lstrip(b"\r\n"), []
        if stream.is_http2:
            self.unread, self._requests = b"", http2.requests_in(stream.data)
        while self.unread and self._read_one():
            pass

    def _read_one(self):
        connection = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
        connection.receive_data(self.unread)
        body = b""
        try:
            head = event = connection.next_event()
            while not isinstance(event, h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    self.unread = b""  # it ends in the middle of a request, which must never arrive whole
                    return False
                body += event.data if isinstance(event, h11.Data) else b""
                event = connection.next_event()
        except h11.RemoteProtocolError:
            return False
        origin = _ORIGIN.match(head.target)
        self._requests.append((head.method, head.target[origin.end() if origin else 0 :], body))
        self.unread = connection.trailing_data[0].lstrip(b"\r\n")
        return True

    def claim(self, seen):
        """Each request that was sent accounts for one that arrived."""
        for request in self._requests:
            if request[:2] == (seen.method, seen.target) and (request[2] == seen.body or _is_dash(request[2], seen)):
                self._requests.remove(request)
                return True
        return False


def _unkept_promises(stream, reply):
    answered = http2.answered_in(reply) if stream.is_http2 else re.findall(rb"(?i)\r\nX-Seen: (\w+)\r\n", reply)
    if [tag for tag in answered if tag in stream.promised][: len(stream.promised)] != stream.promised:
        yield f"{stream.name} should have had answers to {stream.promised}, and had {answered}; it ends {reply[-300:]}"
    sent = repr(http2.messages(stream.data.removeprefix(http2.PREFACE))).encode() if stream.is_http2 else stream.data
    if foreign := [tag for tag in answered if tag not in sent]:
        yield f"{stream.name} had the answers to {foreign}"


def _is_dash(body, seen):
    """nginx logs that body as it does none."""
    return seen.site.server == "nginx" and (body, seen.body) == (b"-", b"")


def _length(recorded, seen):
    """nginx does not log the headers, so for it there is only a least length."""
    least = len(seen.method) + len(f"{seen.site.scheme}://{seen.site.host}") + len(seen.target) + len(seen.body)
    return (recorded or 0) >= least if seen.field_bytes is None else recorded == least + seen.field_bytes


def _recorded(record):
    return record["host"], record["method"], record["path"][:_RECORDED_CHARACTERS]


def _sighted(seen):
    path = seen.target.partition(b"?")[0].decode(errors="replace")
    return seen.site.host, seen.method.decode("latin-1"), path[:_RECORDED_CHARACTERS]


def _shown(seen):
    return f"{seen.site.host} {seen.method} {seen.target[:200]} with {len(seen.body)} bytes, {seen.body[:80]}"
