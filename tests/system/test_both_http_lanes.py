"""One suite of policy cases. HTTP/1.1 and HTTP/2 must give the same verdicts and write the same records."""

import contextlib

import pytest

from tests.lab.daemon import TOKEN
from tests.lab.http2 import Http2Client
from tests.lab.sandbox import read_reply
from tests.lab.waiting import eventually

CONFIG = """
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
    rules:
      - {name: read, hosts: [api.forge.test, intranet.test, cloud.test, gone.test], methods: [GET, HEAD]}
      - {name: keyed, hosts: [api.forge.test], when: 'request.path.startsWith("/keyed")', credential: forge}
      - {name: deploys, hosts: [api.forge.test], methods: [POST], when: 'request.path == "/deploy"', action: ask}
      - {name: keys, hosts: [api.forge.test], when: 'request.path.contains("/keys")', action: deny, severity: critical}
      - name: no-sudo
        hosts: [api.forge.test]
        when: '"1" in request.headers[?"x-sudo"].orValue([]) || "1" in request.query[?"sudo"].orValue([])'
        action: deny
      - name: broken
        hosts: [api.forge.test]
        when: 'request.path == "/broken" && request.headers["absent"][0] == ""'
      - {name: wrong-host, hosts: [www.other.test], credential: forge}
"""
API = "api.forge.test"

# host, method, target, headers, body, then the status and the rule in the record
CASES = [
    (API, "GET", "/repos", [], None, 200, "read"),
    (API, "HEAD", "/repos", [], None, 200, "read"),
    (API, "GET", "/@scope%2fname", [], None, 200, "read"),
    (API, "GET", "/repos?sudo=0", [("x-sudo", "0")], None, 200, "read"),
    (API, "PUT", "/keyed/file", [], b"data", 200, "keyed"),
    (API, "GET", "/keyed", [("authorization", "Bearer my-own")], None, 200, "keyed"),
    (API, "DELETE", "/repos", [], None, 403, "default"),
    (API, "GET", "/repos", [("x-http-method-override", "DELETE")], None, 403, "default"),
    (API, "GET", "/user/keys", [], None, 403, "keys"),
    (API, "GET", "/user/%6beys", [], None, 403, "keys"),
    (API, "PUT", "/keyed/../admin", [], b"data", 403, None),
    (API, "PUT", "/keyed/%2e%2e;/admin", [], b"data", 403, None),
    (API, "GET", "/repos?sudo=0&sudo=1", [], None, 403, "no-sudo"),
    (API, "GET", "/repos", [("x-sudo", "0"), ("x-sudo", "1")], None, 403, "no-sudo"),
    (API, "GET", "/broken", [], None, 403, "broken"),
    (API, "TRACE", "/keyed", [], None, 403, "keyed"),
    (API, "POST", "/deploy", [], b"v=1", 403, "deploys"),
    (API, "POST", "/deploy", [("gatekeeper-grant", "gk1.0.0")], b"v=1", 403, "deploys"),
    (API, "GET", "/repos", [("host", "www.other.test")], None, 403, None),
    (API, "GET", "/repos", [("host", "api.forge.test:8443")], None, 403, None),
    (API, "GET", "/two words", [], None, 400, None),
    (API, "get", "/repos", [], None, 400, None),
    (API, "GET", "/repos#/x", [], None, 400, None),
    (API, "GET", "/repos", [("bad(name", "x")], None, 400, None),
    (API, "GET", "/repos", [("transfer_encoding", "chunked")], None, 400, None),
    ("www.other.test", "GET", "/", [], None, 403, "wrong-host"),
    ("intranet.test", "GET", "/", [], None, 403, "read"),
    ("cloud.test", "GET", "/", [], None, 403, "read"),
    ("gone.test", "GET", "/", [], None, 502, "read"),
]
PER_RUN = ("id", "time", "sandbox", "approval", "seq", "mac")


def over_http1(box, host, authority, method, target, headers, body):
    lines = [f"{method} {target} HTTP/1.1", f"host: {authority}", *(f"{name}: {value}" for name, value in headers)]
    with box.tls(host) as sock:
        sock.sendall("\r\n".join([*lines, "", ""]).encode() + (body or b""))
        return read_reply(sock, method)


def over_http2(box, host, authority, method, target, headers, body):
    with Http2Client.to(box, host) as client:
        return client.request(method, target, headers, body, authority=authority)


def play(daemon, world, send):
    """What the client, the records and the servers each show of the cases."""
    box, replies = daemon.sandbox(), []
    for host, method, target, headers, body, *_ in CASES:
        length = [] if body is None else [("content-length", str(len(body)))]
        others = [header for header in headers if header[0] != "host"] + length
        reply = send(box, host, dict(headers).get("host", host), method, target, others, body)
        replies.append((reply.status, reply.headers["Gatekeeper-Decision"]))
    box.end()
    sandbox = daemon.records(kind="start")[-1]["sandbox"]
    verdicts, outcomes = (
        [{name: value for name, value in record.items() if name not in PER_RUN} for record in lines(sandbox=sandbox)]
        for lines in (daemon.crossings, daemon.outcomes)
    )
    seen = [(r.method, r.target, r.headers.items(), r.body) for s in world.web_servers for r in s.requests]
    world.forge.requests.clear()
    return replies, verdicts, outcomes, seen


def test_both_lanes_give_the_same_verdicts_records_and_requests(serve, world):
    daemon = serve(CONFIG)
    http1, http2 = play(daemon, world, over_http1), play(daemon, world, over_http2)
    assert http1 == http2

    replies, verdicts, _, seen = http2
    assert [status for status, _ in replies] == [case[5] for case in CASES]
    assert [record["rule"] for record in verdicts] == [case[6] for case in CASES]
    assert [request[:2] for request in seen] == [case[1:3] for case in CASES if case[5] == 200]
    assert [dict(request[2]).get("Authorization") for request in seen] == [None] * 4 + [f"Bearer {TOKEN}"] * 2


@pytest.mark.parametrize("send", [over_http1, over_http2])
def test_an_approval_passes_once(serve, world, send):
    daemon = serve(CONFIG)
    box = daemon.sandbox()

    def deploy(body):
        return send(box, API, API, "POST", "/deploy", [("content-length", "3")], body)

    daemon.approve(deploy(b"v=1").json["approval"]["id"])
    assert [deploy(body).status for body in (b"v=2", b"v=1", b"v=1")] == [403, 200, 403]
    assert [request.body for request in world.forge.requests] == [b"v=1"]


def test_each_stream_of_one_connection_is_judged_alone(serve, world):
    with Http2Client.to(serve(CONFIG).sandbox(), API) as client:
        assert client.request("GET", "/first").status == 200
        assert client.request("GET", "/", authority="www.other.test").status == 403
        assert client.request("GET", "/", scheme="http").status == 403
        assert client.request("GET", "https://www.other.test/").status == 400
        assert client.request("GET", "/last").status == 200
    assert [request.target for server in world.web_servers for request in server.requests] == ["/first", "/last"]


def test_http2_cannot_smuggle_a_request_to_an_http1_server(serve, world):
    daemon = serve(CONFIG)
    box = daemon.sandbox()
    smuggled = "DELETE /repos HTTP/1.1\r\nHost: api.forge.test\r\n\r\n"
    attempts = [
        ("/keyed", [("x-note", f"a\r\n\r\n{smuggled}")], b""),
        (f"/keyed HTTP/1.1\r\n\r\n{smuggled}", [], b""),
        ("/keyed", [("transfer-encoding", "chunked")], b"0\r\n\r\n" + smuggled.encode()),
        ("/keyed", [("host", "www.other.test")], b""),
        ("/keyed", [("content-length", "0")], smuggled.encode()),
    ]
    for path, headers, body in attempts:
        with Http2Client.to(box, API) as client, contextlib.suppress(OSError):
            client.send(client.start("PUT", path, headers, end=False), body)
            client.until(lambda: client.closed)
    eventually(lambda: len(daemon.violations()) == len(attempts))
    with Http2Client.to(box, API) as client:
        assert client.request("PUT", "/keyed/honest", body=smuggled.encode()).status == 200
    assert [(r.target, r.body) for r in world.forge.requests if r.body or r.method != "PUT"] == [
        ("/keyed/honest", smuggled.encode())
    ]


def test_a_body_that_needs_approval_and_never_ends_is_refused(serve, world):
    daemon = serve(CONFIG)
    box = daemon.sandbox()
    with box.tls(API) as sock, Http2Client.to(box, API) as client:
        sock.sendall(f"POST /deploy HTTP/1.1\r\nHost: {API}\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n".encode())
        unending, ending = client.start("POST", "/deploy", end=False), client.start("POST", "/deploy", end=False)
        client.send(unending, b"a", end=False)
        client.send(ending, b"b")
        assert dict(client.finish(ending).headers)["gatekeeper-decision"] == "ask"
        assert dict(client.finish(unending).headers)["gatekeeper-decision"] == "deny"
        assert "must end within" in read_reply(sock).json["reason"]
    assert [(record["rule"], "must end" in record["reason"]) for record in daemon.violations()] == [
        ("deploys", True)
    ] * 2
    assert (len(daemon.approvals()), world.forge.connections) == (1, [])
