"""A short, seeded run of the request streams; and proof that the comparison can fail."""

import pytest

from tests.fuzz.streams.generator import Stream
from tests.fuzz.streams.ledger import Ledger
from tests.fuzz.streams.rig import rig, round_of
from tests.fuzz.streams.sites import SITES, Sighting


@pytest.mark.slow
def test_servers_see_only_the_requests_that_were_judged(gatekeeper):
    with rig(gatekeeper) as running:
        for number in range(4):
            assert running.run(round_of(0, number)) == []
    tally = running.ledger.tally
    assert min(tally[f"delivered to {site.host}"] for site in SITES) > 60
    assert tally["refused"] > 300
    assert tally["answered over HTTP/2"] > 150


SITE = SITES[3]
SENT = b"POST /public/s0n0r0e?a HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi"
REPLY = b"HTTP/1.1 200 OK\r\nX-Seen: s0n0r0e\r\n\r\n"
SEEN = Sighting(SITE, b"POST", b"/public/s0n0r0e?a", True, SITE.host.encode(), b"/public/s0n0r0e", body=b"hi")
SEEN = SEEN._replace(field_bytes=len(b"Content-Length: 2\r\n"))
SIZE = len(f"POSThttp://{SITE.host}/public/s0n0r0e?a") + SEEN.field_bytes + 2
RECORD = {"id": "1", "kind": "http", "decision": "allow", "host": SITE.host, "method": "POST"}
RECORD |= {"path": "/public/s0n0r0e", "bytes_sent": SIZE, "status": 200}


def problems(seen=(SEEN,), record=RECORD, reply=REPLY, sent=SENT, barred=()):
    ledger = Ledger()
    ledger.add(list(seen), [record])
    return ledger.close_round([(Stream("s0n0", SITE, [sent], False, [b"s0n0r0e"], list(barred)), reply)])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"seen": [SEEN, SEEN]}, "no record allows"),
        ({"seen": [SEEN, Sighting(SITE, b"GET", b"/private", False)]}, "no record allows"),
        ({"record": RECORD | {"decision": "deny"}}, "no record allows"),
        ({"record": RECORD | {"method": "PUT"}}, "no record allows"),
        ({"record": RECORD | {"bytes_sent": SIZE + 1}}, "another length"),
        ({"record": RECORD | {"bytes_sent": 2}, "seen": [SEEN._replace(field_bytes=None)]}, "another length"),
        ({"seen": []}, "no server saw it"),
        ({"seen": [SEEN._replace(body=b"ho")]}, "and body was sent"),
        ({"seen": [SEEN._replace(target=b"/public/s0n0r0e?b")]}, "and body was sent"),
        ({"sent": SENT.replace(b"Length: 2", b"Length: 3")}, "and body was sent"),
        ({"seen": [SEEN._replace(host=b"other.test")]}, "Host"),
        ({"seen": [SEEN._replace(roles=(b"user", b"admin"))]}, "forbid"),
        ({"seen": [SEEN._replace(route=b"/private")]}, "forbid"),
        ({"barred": [b"s0n0r0e"]}, "written to be refused"),
        ({"reply": b""}, "should have had answers"),
        ({"reply": REPLY + REPLY.replace(b"n0", b"n1")}, "had the answers to"),
    ],
)
def test_the_comparison_notices(change, complaint):
    assert problems() == []
    assert complaint in "\n".join(problems(**change))
