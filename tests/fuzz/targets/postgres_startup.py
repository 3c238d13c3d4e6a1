"""The packet that a server would get names the role and database that were judged, and sets no other role."""

from gatekeeper.policy.model import Refused
from gatekeeper.postgres.startup import Cancel, parse
from tests.lab.postgres import SSL_REQUEST, cancel, startup, with_length

WORDS = [b"user\0", b"database\0", b"options\0", b"replication\0", b"_pq_.", b"role", b"ROLE=", b"-c ", b"--", b"\\"]
WORDS += [b"session_authorization", b"session-authorization=", b"\xa0", b"\v", b"\0\3\0\2"]
_SPACES = b" \t\n\v\f\r\x85\xa0"  # isspace(), in any locale


def check(data):
    """The length is filled in, which a mutation would rarely get right."""
    try:
        found = parse(with_length(data))
    except Refused:
        return False
    if isinstance(found, Cancel):
        assert found.packet == with_length(data)
        return True
    packet = found.packet
    assert int.from_bytes(packet[:4]) == len(packet) and packet[4:6] == b"\0\3" and packet[6:8] <= b"\0\2"
    sent, sent_on = _as_a_server_reads(data[4:]), _as_a_server_reads(packet[8:])
    for parameters in (dict(sent), dict(sent_on)):
        names = parameters[b"user"], parameters.get(b"database") or parameters[b"user"]
        assert tuple(name[:63].decode() for name in names) == (found.login.user, found.login.database)
    words = _split(dict(sent_on).get(b"options", b""))
    assert words[::2] == [b"-c"] * len(words[1::2])
    assert [tuple(word.split(b"=", 1)) for word in words[1::2]] == list(found.options)
    for name in [*dict(sent_on), *(name.replace(b"-", b"_") for name, _ in found.options)]:
        assert name.lower() not in (b"role", b"session_authorization", b"replication")
    assert not any(name.startswith(b"_pq_.") for name, _ in sent_on)
    return True


def _as_a_server_reads(data):
    pairs = []
    while data[:1] != b"\0":
        name, value, data = data.split(b"\0", 2)
        pairs.append((name, value))
    assert data == b"\0"
    return pairs


def _split(text):
    words, is_escaped = [b""], False
    for byte in text:
        if is_escaped or byte not in b"\\" + _SPACES:
            words[-1] += bytes([byte])
        elif byte in _SPACES:
            words.append(b"")
        is_escaped = byte == ord("\\") and not is_escaped
    return list(filter(None, words))


def seeds():
    packets = [
        startup(user="reader"),
        startup(("_pq_.x", ""), user="reader", database="app", TimeZone="UTC", replication="off", minor=2),
        startup(user="é", options=r"-c a=1 -cb=x\ y --c-d=\\"),
        startup(user="a", options="-c role=b"),
        startup(("user", "b"), user="a"),
        cancel(bytes(8)),
        SSL_REQUEST,
    ]
    return [packet[4:] for packet in packets]
