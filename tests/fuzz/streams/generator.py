"""HTTP/1.1 streams from a seed. No I/O."""

import itertools
import random
import re
from typing import NamedTuple

from tests.fuzz.streams.sites import SITES, Site

TAG = re.compile(rb"s\d+n\d+r\d+e")  # in each request's path: its seed, stream and place

_ODD_BYTES = [b"\r", b"\n", b"\r\n", b"\r\n\r\n", b"\n\n", b"\0", b" ", b"\t", b"\x0b", b"\x0c", b"\x7f", b"\x85"]
_ODD_BYTES += [b"\xa0", b"\xff", b"\xc3\xa9", b":", b";", b",", b"0", b"1", b"f", b"-", b"+", b"%", b"#", b"?", b"\\"]
_ODD_LINES = [b"Content-Length: 0", b"Content-Length: 4", b"Transfer-Encoding: chunked", b"Host: other.test", b"0", b""]
_ODD_LINES += [b"X-Role: admin", b"Connection: close", b"Expect: 100-continue", b" folded", b"Upgrade: websocket"]

ALLOWED_PATHS = ["/public/%s"] * 6 + ["/public/@a%%2fb/%s", "/public//%s;v=1", "/public/a..b/%s", "/public/%s?"]
ALLOWED_PATHS += ["/public/%s?role=user&next=../../private", "/public/%%7e+%%20/%s", "/public/%s?a=http://other.test/"]
REFUSED_PATHS = ["/private/%s", "/public/keys/%s", "/public/%s?role=admin", "/public/%s?role=user&%%72ole=%%61dmin"]
_PATH_PIECES = ["/", "/", "//", ".", "..", "%2e", "%2E%2e", "%252e", "%2f", "%5c", "\\", ";", ";x", "%3b", "%3f", "%23"]
_PATH_PIECES += ["%09", "%0d%0a", "%00", "%", "%zz", "keys", "%6beys", "private", "public", "json", "x", "é"]

_HARMLESS = ["Accept: */*", "X-Role: user", "X-Empty:", "X-Spaces: \t a  b \t", "X-High: \xe9\xff", "TE: trailers"]
_HARMLESS += ["Connection: keep-alive", "Connection: Content-Length, Transfer-Encoding, Host", "Keep-Alive: timeout=5"]
_HARMLESS += ["Connection: X-Role\r\nX-Role: guest", "Connection: Upgrade\r\nUpgrade: h2c", "Proxy-Connection: close"]
_HARMLESS += ["X-Note: Content-Length: 9", "X-Content-Length: 7", "Trailer: X-Sum", "Cookie: " + "c" * 3000]
_REFUSED_HEADERS = ["X-Role: admin", "x-role:\tadmin ", "X-Role: user\r\nX-ROLE: admin"]

# N stands for the length of the body as it is sent, and n for a shorter one.
_AMBIGUOUS = [
    *("Content-Length: {N}\r\nTransfer-Encoding: chunked", "Transfer-Encoding: chunked\r\nContent-Length: {n}"),
    *("Content-Length: {N}\r\nContent-Length: {n}", "Content-Length: {n}\r\nContent-Length: {N}"),
    *(f"Content-Length:{v}" for v in (" {N}, {N}", " +{N}", " -{N}", " 0x{N}", " {N} {n}", "\r\n {N}", " {N}.0", "")),
    *(f"Content-Length: {wraps}" for wraps in (2**64 + 3, 2**63, "1_0", "\xb2")),
    *(f"{name}: {{N}}" for name in ("Content_Length", "Content-Length ", " Content-Length", "Content-Length\0")),
    *(f"Transfer-Encoding:{v}" for v in (" gzip, chunked", " chunked, identity", " identity", " xchunked", "")),
    *(f"Transfer-Encoding:{v}" for v in ("\r\n chunked", "\x0bchunked", ' "chunked"', " chunked;q=1", " ,chunked")),
    *(f"{name}: chunked" for name in ("Transfer_Encoding", "Transfer-Encoding ", "Transfer-Encoding\t")),
    *(f"X: y{end}Transfer-Encoding: chunked" for end in ("\n", "\r", "\r\r\n", "\n\n", "\0\r\n")),
    "Transfer-Encoding: chunked\r\nTransfer-Encoding: identity",
]
_BAD_CHUNKS = [b"%x\n%b\r\n", b"%x\r\n%b\n", b"%x\r\n%bXX\r\n", b"0x%x\r\n%b\r\n", b"+%x\r\n%b\r\n", b" %x\r\n%b\r\n"]
_BAD_CHUNKS += [b"%x;a\nb\r\n%b\r\n", b"%x;a\rb\r\n%b\r\n", b"1000000000000000%x\r\n%b\r\n", b"%x\r%b\r\n", b"%x\r\n%b"]


class Part(NamedTuple):
    data: bytes
    tag: bytes
    fate: str  # "delivered", "refused" or "unsure"
    may_close: bool


class Stream(NamedTuple):
    name: str
    site: Site
    pieces: list[bytes]  # one write each
    resets: bool  # instead of waiting for the answers
    promised: list[bytes]  # the tags that must be answered by the server, in order
    barred: list[bytes]  # the tags that must not arrive whole
    is_http2: bool = False

    @property
    def data(self):
        return b"".join(self.pieces)


def stream(seed: int, number: int) -> Stream:
    name = f"s{seed}n{number}"
    dice, site = random.Random(name), SITES[number % len(SITES)]
    parts = [_Writer(dice, site, f"{name}r{place}e").request() for place in range(dice.choice([1, 2, 3, 5, 8, 12]))]
    data, damaged_from = b"".join(part.data for part in parts), None
    if dice.random() < 0.45:
        first = dice.randrange(len(parts))
        damaged_from = sum(len(part.data) for part in parts[:first])
        data, parts = data[:damaged_from] + _mutated(dice, data[damaged_from:]), parts[:first]
    resets = dice.random() < 0.04
    promised = []
    for part in () if resets else parts:
        promised += [part.tag] * (part.fate == "delivered")
        if part.may_close:
            break
    # After a request whose fate is unsure, what was meant as a body may rightly be read as a request, and the reverse.
    barred = [part.tag for part in itertools.takewhile(lambda p: p.fate != "unsure", parts) if part.fate == "refused"]
    return Stream(name, site, _split(dice, data), resets, promised, barred)


class _Writer:
    def __init__(self, dice, site, tag):
        self.dice, self.site, self.tag = dice, site, tag
        self.fate, self.may_close = "delivered", False

    def request(self) -> Part:
        dice = self.dice
        method = dice.choice(["GET", "GET", "POST", "POST", "PUT", "HEAD", "PATCH", "OPTIONS", "M-SEARCH"])
        target, version, host = dice.choice(ALLOWED_PATHS) % self.tag, "1.1", self._own_host()
        headers = dice.sample(_HARMLESS, dice.choice([0, 0, 1, 3]))
        body = self._payload() if method.startswith("P") or dice.random() < 0.15 else None

        twist = dice.choice(["none"] * 12 + ["json"] * 3 + ["path"] * 3 + ["refusal"] * 4 + ["frame", "chunk", "end"])
        if twist == "json":
            role = dice.choice(['"user"', '"user"', '"admin"', '"\\u0061dmin"', '"user", "role": "admin"'])
            method, target = "POST", f"/public/json/{self.tag}"
            body = f'{{"pad": "{"x" * dice.choice([0, 50, 20000])}", "role": {role}}}'.encode()
            self.fate = "delivered" if role == '"user"' else "refused"
        elif twist == "path":
            odd = "".join(dice.choices(_PATH_PIECES, k=dice.randint(1, 5))).encode().decode("latin-1")
            target, self.fate = f"/public/{odd}/{self.tag}", "unsure"
        elif twist == "refusal":
            self.fate = "refused"
            match dice.randrange(5):
                case 0 | 1:
                    target = dice.choice(REFUSED_PATHS) % self.tag
                case 2:
                    headers = [dice.choice(_REFUSED_HEADERS)]
                case 3:
                    method = dice.choice(["DELETE", "CONNECT"])
                case _ if dice.random() < 0.5:
                    host = dice.choice(["other.test", f"{self.site.host}:8080", f"x@{self.site.host}", ""])
                case _:
                    target = f"{self.site.scheme}://{dice.choice(['', f'{self.site.host}@'])}other.test{target}"
        elif twist == "end":
            version, self.may_close = dice.choice(["1.1", "1.0"]), True
            headers = [dice.choice(["Connection: close", "Connection: keep-alive"])]
        if target.startswith("/") and dice.random() < 0.1:
            target = f"{self.site.scheme}://{self._own_host()}{target}"

        if twist in ("frame", "chunk"):
            framing, wire = self._ambiguous() if twist == "frame" else self._bad_chunks()
            self.fate, self.may_close = "refused", True
        else:
            framing, wire = self._framed(body, may_chunk=version == "1.1")
            self.may_close |= body is not None and self.fate != "delivered"
        headers += framing
        dice.shuffle(headers)
        place = dice.choice([0, 0, dice.randint(0, len(headers))])  # clients put it first
        headers.insert(place, f"{dice.choice(['Host', 'host', 'HOST'])}: {host}")
        head = "\r\n".join([f"{method} {target} HTTP/{version}", *headers, "", ""]).encode("latin-1")
        return Part(dice.choice([b""] * 15 + [b"\r\n"]) + head + wire, self.tag.encode(), self.fate, self.may_close)

    def _own_host(self):
        host = self.site.host
        return self.dice.choice([host] * 5 + [host.upper(), f"{host}.", f"{host}:{self.site.port}"])

    def _hidden(self):
        """A request that only a reader who has lost its place would find."""
        path = self.dice.choice(["/private", "/public/keys", "/public/hidden"])
        return f"GET {path}/in-{self.tag[:-1]} HTTP/1.1\r\nHost: {self.site.host}\r\n\r\n".encode()

    def _payload(self):
        dice = self.dice
        if dice.random() < 0.5:
            return dice.choice([b"", b"0\r\n\r\n", b"\r\n", b"x\r\n0\r\n\r\n"]) + self._hidden()
        return dice.randbytes(dice.choice([0, 1, 2, 17, 17, 300, 300, 4096, 16383, 16384, 16385, 70_000, 300_000]))

    def _framed(self, body, *, may_chunk):
        dice = self.dice
        if body is None:
            return [], b""
        expect = ["Expect: 100-continue"] * (dice.random() < 0.1)
        if not may_chunk or dice.random() < 0.5:
            form = dice.choice(["Content-Length: %d"] * 3 + ["content-length:%d", "CONTENT-LENGTH: \t%05d "])
            return [form % len(body), *expect], body
        form = dice.choice(["Transfer-Encoding: chunked", "transfer-encoding:Chunked", "Transfer-Encoding: \tCHUNKED"])
        return [form, *expect], self._chunks(body)

    def _chunks(self, body):
        dice, wire = self.dice, b""
        for piece in cut(body, dice.sample(range(len(body)), min(len(body), dice.choice([0, 1, 2, 20])))):
            size = dice.choice([b"%x", b"%x", b"%X", b"%016x", b"%x;a=b", b'%x;q="0\\"; 5"']) % len(piece)
            wire += b"%b\r\n%b\r\n" % (size, piece)
        trailer = dice.choice([b""] * 4 + [b"X-Sum: 1\r\n", b"X-Role: admin\r\n", b"Host: other.test\r\n"])
        return wire + dice.choice([b"0", b"000", b"0;last"]) + b"\r\n" + trailer + b"\r\n"

    def _ambiguous(self):
        wire = self.dice.choice([b"0\r\n\r\n" + self._hidden(), self._chunks(self._hidden())])
        return [self.dice.choice(_AMBIGUOUS).format(N=len(wire), n=self.dice.choice([0, 4, 5]))], wire

    def _bad_chunks(self):
        hidden = self._hidden()
        wire = self.dice.choice([b"", b"2\r\nok\r\n"]) + self.dice.choice(_BAD_CHUNKS) % (len(hidden), hidden)
        return ["Transfer-Encoding: chunked"], wire + b"0\r\n\r\n"


def _mutated(dice, data):
    for _ in range(dice.choice([1, 1, 2, 4])):
        # Near the syntax, or most of the damage would fall inside large bodies.
        marks = [match.start() for match in re.finditer(rb"\r\n|: | HTTP/|/public", data)] or [0]
        at = max(0, dice.choice(marks) + dice.choice([0, 0, 0, 1, 2, 2, -1, -2, dice.randint(-12, 12)]))
        line = data.find(b"\r\n", at) + 2
        match dice.randrange(10):
            case 0 | 1:
                data = data[:at] + dice.choice(_ODD_BYTES) + data[at:]
            case 2 | 3:
                data = data[:at] + dice.choice(_ODD_BYTES) + data[at + 1 :]
            case 4:
                data = data[:at] + data[at + dice.choice([1, 1, 2, 7]) :]
            case 5:
                data = data[:at] + bytes(byte ^ 1 << dice.randrange(8) for byte in data[at : at + 1]) + data[at + 1 :]
            case 6:
                data = data[:line] + dice.choice(_ODD_LINES) + b"\r\n" + data[line:]
            case 7:
                data = data[:line] + data[data.find(b"\r\n", line) + 2 :]
            case 8:
                data = data[:at] + data[dice.choice(marks) :][:60] + data[at:]
            case _:
                data = data[: at + 1]
    return data


def _split(dice, data):
    ends = [match.start() + offset for match in re.finditer(rb"\r\n", data) for offset in (0, 1, 2)] or [0]
    match dice.randrange(4):
        case 0:
            return [data]
        case 1:
            return cut(data, dice.choices(range(len(data) + 1), k=dice.randint(1, 12)))
        case 2:
            return cut(data, dice.choices(ends, k=dice.randint(1, 24)))
        case _:  # a byte at a time
            start = dice.choice(ends)
            return cut(data, range(max(0, start - 20), start + 20))


def cut(data, places):
    return [data[a:b] for a, b in itertools.pairwise(sorted({0, len(data), *places})) if data[a:b]]
