"""HTTP/2 connections from a seed, and a lenient reading of what was sent and answered on one. No I/O."""

import contextlib
import random
import struct
from collections import defaultdict

import hpack

from tests.fuzz.streams.generator import ALLOWED_PATHS, REFUSED_PATHS, Stream, cut
from tests.fuzz.streams.sites import SITES

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RESET, SETTINGS, PUSH, PING, GOAWAY, WINDOW, CONTINUATION = range(10)
END_STREAM, END_HEADERS, PADDED, HAS_PRIORITY = 1, 4, 8, 32

# Without TLS, the servers would be spoken to in HTTP/2 too. This way each request is written anew as HTTP/1.1.
_SITES = [site for site in SITES if site.lane != "plain"]
_HARMLESS = [("accept", "*/*"), ("x-role", "user"), ("x-empty", ""), ("te", "trailers"), ("cookie", "a=" + "c" * 3000)]
_HARMLESS += [("cookie", "b=1"), ("x-note", "content-length: 9"), ("x-high", "\xe9\xff")]
# Each would say something else, or begin another request, once it is written as HTTP/1.1.
_MALFORMED = [("x", "y\r\nx-role: admin"), ("x", "y\nx-role: admin"), ("x", "y\r\n\r\nGET /private HTTP/1.1")]
_MALFORMED += [("x-role: admin\r\nx", "y"), ("x-role:admin", "y"), ("x y", "z"), ("x", "y\0"), ("X-Role", "admin")]
_MALFORMED += [("transfer-encoding", "chunked"), ("connection", "x-role"), ("host", "other.test")]
_MALFORMED += [(":path", "/private"), (":method", "DELETE"), (":authority", "other.test"), ("", "x")]
_BAD_PSEUDO = [(":method", "GET /private HTTP/1.1\r\nx:"), (":method", "GET /private"), (":method", "DELETE")]
_BAD_PSEUDO += [(":authority", "other.test"), (":authority", "x@other.test"), (":scheme", "https://other.test/?")]
_BAD_PATHS = ["/public/%s HTTP/1.1\r\nx-role: admin\r\nx:", "/public/%s x", "public/%s", "https://other.test/public/%s"]


def frame(kind, flags, number, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, number) + payload


_IDLE_FRAMES = [
    frame(PING, 0, 0, bytes(8)),
    frame(WINDOW, 0, 0, b"\0\0\1\0"),
    frame(SETTINGS, 0, 0),
    frame(99, 7, 0, b"x"),
    frame(16, 0, 0, b"\0\0\0\1u=1"),
]


def stream(seed: int, number: int) -> Stream:
    """One connection, whose requests' frames are shuffled together."""
    name = f"s{seed}n{number}"
    dice, site = random.Random(name), _SITES[number % len(_SITES)]
    requests = [_Request(dice, site, f"{name}r{at}e", 2 * at + 1) for at in range(dice.choice([1, 2, 3, 5, 8, 12]))]
    encoder, frames, unopened, sending = hpack.Encoder(), [frame(SETTINGS, 0, 0)], requests[::-1], []
    while unopened or sending:
        if unopened and (not sending or dice.random() < 0.5):
            sending.append(unopened.pop().frames(encoder))
            chosen = sending[-1]
        else:
            chosen = dice.choice(sending)
        if (more := next(chosen, None)) is None:
            sending.remove(chosen)
        frames += (more or []) + [dice.choice(_IDLE_FRAMES)] * (dice.random() < 0.1)
    is_damaged, resets = dice.random() < 0.3, dice.random() < 0.04
    data = PREFACE + b"".join(_damaged(dice, frames) if is_damaged else frames)
    may_close = is_damaged or resets or any(request.may_close for request in requests)
    promised = [] if may_close else [request.tag for request in requests if request.fate == "delivered"]
    barred = [] if is_damaged else [request.tag for request in requests if request.fate == "refused"]
    pieces = cut(data, dice.choices(range(len(data)), k=dice.choice([0, 1, 12])))
    return Stream(name, site, pieces, resets, promised, barred, is_http2=True)


class _Request:
    def __init__(self, dice, site, tag, number):
        self.dice, self.tag, self.number = dice, tag.encode(), number
        self.fate, self.may_close, self.is_cut_short, self.is_reset = "delivered", False, False, False
        method = dice.choice(["GET", "GET", "POST", "POST", "PUT", "HEAD", "PATCH", "OPTIONS"])
        pseudo = {":method": method, ":scheme": "https", ":authority": site.host}
        pseudo[":path"] = dice.choice(ALLOWED_PATHS) % tag
        headers = dice.sample(_HARMLESS, dice.choice([0, 0, 1, 3]))
        hidden = f"0\r\n\r\nGET /private/in-{tag[:-1]} HTTP/1.1\r\nHost: {site.host}\r\n\r\n".encode()
        self.body = dice.choice([hidden, dice.randbytes(dice.choice([0, 1, 300, 16385, 60_000]))])
        self.body = self.body if method.startswith("P") or dice.random() < 0.15 else None
        length = None if self.body is None or dice.random() < 0.5 else len(self.body)

        twist = dice.choice(
            ["none"] * 24 + ["json", "refusal"] * 4 + ["malformed", "length", "reset", "unfinished"] * 2
        )
        if twist == "json":
            role = dice.choice(['"user"', '"user"', '"admin"', '"\\u0061dmin"', '"user", "role": "admin"'])
            pseudo |= {":method": "POST", ":path": f"/public/json/{tag}"}
            self.body, length = f'{{"pad": "{"x" * dice.choice([0, 20000])}", "role": {role}}}'.encode(), None
            self.fate = "delivered" if role == '"user"' else "refused"
        elif twist == "refusal":
            self.fate = "refused"
            if dice.random() < 0.6:
                pseudo[":path"] = dice.choice(REFUSED_PATHS) % tag
            else:
                headers.append(("x-role", "admin"))
        elif twist == "malformed":
            self.fate, self.may_close = "refused", True
            if dice.random() < 0.5:
                headers.insert(dice.choice([0, len(headers)]), dice.choice(_MALFORMED))
            else:
                pseudo.update([dice.choice([*_BAD_PSEUDO, *((":path", path % tag) for path in _BAD_PATHS)])])
        elif twist == "length":  # what it declares may arrive as a request of its own, but the rest must not
            self.fate, self.may_close, self.body = "unsure", True, hidden
            length = dice.choice([0, 5, len(hidden) + 1, f"+{len(hidden)}", f"{len(hidden)}, 5", -1])
        elif twist == "reset":
            self.fate, self.is_reset, self.is_cut_short = "unsure", True, dice.random() < 0.5
        elif twist == "unfinished":
            self.fate, self.body, length, self.is_cut_short = "refused", hidden, None, True
        self.head = [*dice.sample(list(pseudo.items()), 4), *headers]
        self.head += [] if length is None else [("content-length", str(length))]

    def frames(self, encoder):
        """Gives those that must stay together at a time. A head is encoded only when its turn comes."""
        dice = self.dice
        yield self._block(encoder, self.head, ends=self.body is None)
        if self.body is not None:
            places = [*range(0, len(self.body), 16000), *dice.choices(range(len(self.body) + 1), k=dice.randrange(4))]
            pieces, trailer = cut(self.body, places) + [b""] * dice.randrange(2) or [b""], dice.random() < 0.15
            for at, piece in enumerate(pieces, 1):
                flags = END_STREAM * (at == len(pieces) and not (trailer or self.is_cut_short))
                yield [self._padded(DATA, flags, piece)]
            if trailer and not self.is_cut_short:
                yield self._block(encoder, [dice.choice([("x-sum", "1"), ("x-role", "admin")])], ends=True)
        if self.is_reset:
            yield [frame(RESET, 0, self.number, b"\0\0\0\x08")]

    def _block(self, encoder, fields, *, ends):
        block = encoder.encode([(key.encode("latin-1"), value.encode("latin-1")) for key, value in fields], False)
        first, *rest = cut(block, self.dice.choices(range(len(block)), k=self.dice.choice([0, 0, 0, 1, 3])))
        priority = b"\0\0\0\0\x10" * (self.dice.random() < 0.2)
        flags = END_STREAM * ends | END_HEADERS * (not rest) | HAS_PRIORITY * bool(priority)
        more = (
            frame(CONTINUATION, END_HEADERS * (at == len(rest)), self.number, each) for at, each in enumerate(rest, 1)
        )
        return [self._padded(HEADERS, flags, priority + first), *more]

    def _padded(self, kind, flags, payload):
        if self.dice.random() < 0.8:
            return frame(kind, flags, self.number, payload)
        size = self.dice.choice([0, 1, 255])
        return frame(kind, flags | PADDED, self.number, bytes([size]) + payload + bytes(size))


def _damaged(dice, frames):
    frames = list(frames)
    for _ in range(dice.choice([1, 1, 2, 4])):
        at = dice.randrange(len(frames))
        match dice.randrange(6):
            case 0:
                frames[at] = b""
            case 1:
                frames.insert(dice.randrange(len(frames)), frames[at])
            case 2:
                payload = dice.randbytes(dice.choice([0, 4, 5, 6, 8]))
                frames.insert(at, frame(dice.randrange(11), dice.randrange(64), dice.randrange(6), payload))
            case 3:
                frames[at:] = [frames[at][: dice.randrange(20)]]
            case _ if frames[at]:  # mostly in a frame's own header
                changed = bytearray(frames[at])
                changed[dice.randrange(min(len(changed), dice.choice([9, 9, 60])))] ^= 1 << dice.randrange(8)
                frames[at] = bytes(changed)
    return frames


def messages(data: bytes) -> list[tuple[list[tuple[bytes, bytes]], bytes, bool]]:
    """Each stream's fields, its body and whether it ended, in the streams' order, as far as the frames can be read."""
    decoder, block = hpack.Decoder(max_header_list_size=1 << 20), b""
    fields, bodies, ended = defaultdict(list), defaultdict(bytes), set()
    with contextlib.suppress(hpack.HPACKError):
        while len(data) >= 9 and len(data) >= (end := 9 + int.from_bytes(data[:3])):
            (kind, flags, number), payload, data = struct.unpack(">BBI", data[3:9]), data[9:end], data[end:]
            number &= 0x7FFFFFFF
            if kind in (DATA, HEADERS) and flags & PADDED and payload:
                payload = payload[1 : len(payload) - payload[0]]
            if kind == DATA and number not in ended:
                bodies[number] += payload
            elif kind in (HEADERS, CONTINUATION):
                block += payload[5:] if kind == HEADERS and flags & HAS_PRIORITY else payload
                if flags & END_HEADERS:
                    fields[number] += decoder.decode(block, raw=True)
                    block = b""
            if kind in (DATA, HEADERS) and flags & END_STREAM:
                ended.add(number)
    return [(fields[number], bodies[number], number in ended) for number in sorted(fields)]


def requests_in(data: bytes) -> list[tuple[bytes, bytes, bytes]]:
    """The method, target and body of each that a server may get whole: it ended, or has all that it declares."""
    found = []
    for fields, body, has_ended in messages(data.removeprefix(PREFACE)):
        head = dict(reversed(fields))
        length = int(declared) if (declared := head.get(b"content-length", b"")).isdigit() else None
        if has_ended if length is None else len(body) >= length:
            found.append((head.get(b":method"), head.get(b":path"), body[:length]))
    return found


def answered_in(reply: bytes) -> list[bytes]:
    """The tags of the requests that a server answered."""
    return [value for fields, _, _ in messages(reply) for name, value in fields if name == b"x-seen"]
