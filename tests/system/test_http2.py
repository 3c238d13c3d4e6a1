"""The HTTP/2 lane: in front of nginx, which speaks it, and of a server that does not."""

import contextlib
import hashlib
import random
import threading
import time

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from gatekeeper.core import limits
from tests.lab.daemon import TOKEN
from tests.lab.http2 import Http2Client, serve_http2
from tests.lab.processes import peak_memory
from tests.lab.programs import running
from tests.lab.sandbox import reset_on_close
from tests.lab.waiting import eventually
from tests.lab.world import SPARE

CONFIG = """
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [brokered.forge.test]}
    rules:
      - {name: terminated, hosts: [terminated.forge.test], tls: terminate}
      - {name: preferred, hosts: [preferred.forge.test], tls: terminate, http2: true}
      - {name: brokered, hosts: [brokered.forge.test], credential: forge}
      - {name: headers, hosts: [headers.forge.test], when: '!("x-sudo" in request.headers)'}
"""
MIB = 1 << 20
BLOCK = random.Random(2).randbytes(MIB)

both_routes = pytest.mark.parametrize("host", ["terminated.forge.test", "brokered.forge.test"])


@pytest.fixture
def nginx(world, tmp_path):
    """Takes the place of forge.test. Gives a function that reads its log: protocol, connection, credential."""
    (tmp_path / "server.pem").write_bytes(world.authority.issue(["*.forge.test"], time.time()))
    with (tmp_path / "large").open("wb") as file:
        file.truncate(256 * MIB)
    temporary = " ".join(
        f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {tmp_path}/pid; events {{}}
        http {{
            {temporary}
            log_format short '$server_protocol|$connection|$http_authorization';
            access_log {tmp_path}/log short;
            server {{
                listen {SPARE}:443 ssl http2; listen {SPARE}:80 http2;
                ssl_certificate {tmp_path}/server.pem; ssl_certificate_key {tmp_path}/server.pem;
                keepalive_requests 50;
                location / {{ return 200 "hello"; }}
                location /large {{ root {tmp_path}; }}
            }}
        }}""")
    world.dns.zone["*.forge.test"] = [SPARE]
    with running(world, 443, "nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"):
        yield lambda: [line.split("|") for line in (tmp_path / "log").read_text().splitlines()]


def test_a_client_that_offers_both_gets_http2_only_where_a_rule_says_so(box, nginx):
    for host, version in [("terminated", "1.1"), ("preferred", "2")]:
        assert box.curl("-w", " %{http_version}", f"https://{host}.forge.test/").stdout == f"hello {version}"
    eventually(lambda: [line[0] for line in nginx()] == ["HTTP/1.1", "HTTP/2.0"])


def test_http2_without_tls_is_judged_too(box, nginx):
    assert box.curl("--http2-prior-knowledge", "http://headers.forge.test/").stdout == "hello"
    refused = box.curl("--http2-prior-knowledge", "-H", "X-Sudo: 1", "http://headers.forge.test/")
    assert '"decision":"deny"' in refused.stdout
    eventually(lambda: [line[0] for line in nginx()] == ["HTTP/2.0"])


@both_routes
def test_streams_share_a_connection_and_survive_the_servers_goaway(box, nginx, host):
    with Http2Client.to(box, host) as client:
        for _ in range(4):
            burst = [client.start("GET", "/") for _ in range(40)]
            assert [bytes(client.finish(number).body) for number in burst] == [b"hello"] * 40
    eventually(lambda: len(nginx()) == 160)
    assert {line[0] for line in nginx()} == {"HTTP/2.0"}
    assert 4 <= len({line[1] for line in nginx()}) <= 8
    assert {line[2] for line in nginx()} == {f"Bearer {TOKEN}" if "brokered" in host else "-"}


@both_routes
@pytest.mark.exec("serve")
@pytest.mark.slow
def test_a_stalled_stream_costs_bounded_memory_and_does_not_block_its_neighbour(daemon, box, nginx, host):
    workers = [pid for role, pid in daemon.pids().items() if role in ("proxy", "broker")]
    with Http2Client.to(box, host) as client:
        assert client.request("GET", "/").body == b"hello"
        before = [peak_memory(pid) for pid in workers]
        client.protocol.increment_flow_control_window(1 << 30)
        client.acknowledging = False
        large = client.start("GET", "/large")
        client.until(lambda: len(client.streams[large].body) == 65535)
        time.sleep(1)
        assert client.request("GET", "/").body == b"hello"

        # Now the windows are wide open, and only the socket holds the server back.
        client.protocol.increment_flow_control_window(1 << 30, large)
        client.flush()
        time.sleep(1)
        assert len(client.finish(large).body) == 256 * MIB
    assert all(peak_memory(pid) - start < 32 * MIB for pid, start in zip(workers, before, strict=True))


@both_routes
def test_bodies_without_a_length_are_framed_for_an_http1_server(box, world, host):
    def answer(request):
        digest = hashlib.sha256(request.read_body()).hexdigest().encode()
        request.wfile.write(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n40\r\n%b\r\n0\r\nSum: 7\r\n\r\n" % digest
        )

    world.forge.routes["/up"] = answer
    with Http2Client.to(box, host) as client:
        number = client.start("POST", "/up", end=False)
        client.send(number, BLOCK * 8)
        received = client.finish(number)
        assert (received.body.decode(), received.trailers) == (hashlib.sha256(BLOCK * 8).hexdigest(), {"sum": "7"})
        head = client.request("HEAD", "/next")
        assert (head.status, head.body, int(head.headers["Content-Length"]) > 0) == (200, b"", True)
    assert world.forge.requests[0].headers["Transfer-Encoding"] == "chunked"


def test_a_requests_trailers_pass_unless_they_could_change_its_verdict(box, world):
    raw = []

    def answer(request):
        lines = [request.rfile.readline()]
        while lines[-1] != b"\r\n":
            lines.append(request.rfile.readline())
        raw.append(b"".join(lines))
        request.reply(b"")

    world.forge.routes["/up"] = answer
    for host in ("terminated", "brokered", "headers"):
        with Http2Client.to(box, f"{host}.forge.test") as client:
            number = client.start("POST", "/up", end=False)
            client.send(number, b"abc", end=False)
            trailers = [("x-sum", "7"), ("authorization", "mine"), ("x-http-method-override", "DELETE")]
            client.protocol.send_headers(number, trailers, end_stream=True)
            client.flush()
            assert client.finish(number).ended
    assert raw == [b"3\r\nabc\r\n0\r\nx-sum: 7\r\n\r\n"] * 2 + [b"3\r\nabc\r\n0\r\n\r\n"]


@both_routes
def test_an_upstream_abort_resets_only_its_stream(box, world, host):
    def abort(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nhalf")
        time.sleep(0.1)
        reset_on_close(request.connection)
        request.close_connection = True

    world.forge.routes["/abort"] = abort
    with Http2Client.to(box, host) as client:
        received = client.finish(client.start("GET", "/abort"))
        assert (received.ended, received.reset) == (False, ErrorCodes.INTERNAL_ERROR)
        assert client.request("GET", "/").status == 200


@both_routes
def test_cancelling_a_stream_ends_the_request_at_the_server(box, world, host):
    closed = threading.Event()

    def endless(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nfirst\n")
        with contextlib.suppress(OSError):
            request.rfile.read(1)
        closed.set()

    world.forge.routes["/endless"] = endless
    with Http2Client.to(box, host) as client:
        number = client.start("GET", "/endless")
        client.until(lambda: client.streams[number].body)
        client.protocol.reset_stream(number, ErrorCodes.CANCEL)
        assert client.request("GET", "/").status == 200
        assert closed.wait(20)


def test_a_refusal_does_not_wait_for_the_body(box, world):
    with Http2Client.to(box, "headers.forge.test") as client:
        refused = client.start("POST", "/", [("x-sudo", "1"), ("expect", "100-continue")], end=False)
        assert (client.finish(refused).headers[0][1], client.streams[refused].interim) == ("403", [])
        allowed = client.start("POST", "/", [("expect", "100-continue")], end=False)
        client.until(lambda: client.streams[allowed].interim == [100])
        client.send(allowed, b"body")
        assert client.finish(allowed).headers[0][1] == "200"
    assert [request.body for request in world.forge.requests] == [b"body"]


def test_too_many_streams_or_resets_close_the_connection(daemon, box):
    head = {":method": "POST", ":scheme": "https", ":authority": "headers.forge.test", ":path": "/", "x-sudo": "1"}

    def survives(count, *, reset, box=box):
        with Http2Client.to(box, "headers.forge.test") as client, contextlib.suppress(OSError):
            numbers = range(1, 2 * count, 2)
            for number in numbers:
                client.protocol.send_headers(number, list(head.items()))
                if reset and number != numbers[-1]:
                    client.protocol.reset_stream(number)
            client.flush()
            client.until(lambda: client.closed or client.streams[numbers[-1]].ended)
            return not client.closed
        return False

    assert survives(limits.HTTP2_STREAMS, reset=False)
    assert not survives(limits.HTTP2_STREAMS + 1, reset=False)
    assert survives(100, reset=True)
    # In a sandbox of its own, since past a thousand refusals the reasons are merged.
    assert not survives(4 * limits.HTTP2_RESET_BURST, reset=True, box=daemon.sandbox())
    for cause in ("TooManyStreams", "reset too many"):
        eventually(lambda cause=cause: any(cause in record["reason"] for record in daemon.violations(rule=None)))


def test_another_protocol_is_refused_at_once_with_a_reason(daemon, box, world):
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        box.tls("terminated.forge.test", context=box.tls_context(["imap"]))
    assert "offers only imap" in daemon.violations()[0]["reason"]
    assert not world.forge.connections


@both_routes
def test_large_uploads_and_downloads_share_a_connection(serve, world, host):
    world.forge.routes["/down"] = lambda request: request.reply(BLOCK * 16)
    world.forge.routes["/up"] = lambda request: request.reply(b"%d" % len(request.read_body()))
    box = serve(CONFIG.replace("{name: ", "{http2: true, name: ").replace(", http2: true}", "}")).sandbox()
    report = "-sS -m 30 -o /dev/null -w '%{http_version} %{http_code} %{size_download} %{size_upload}\\n'"
    transfers = [f"{report} https://{host}/down", f"{report} -T /tmp/file https://{host}/up"] * 4
    done = box.sh(f"head -c {16 * MIB} /dev/zero >/tmp/file; curl -Z --no-progress-meter {' --next '.join(transfers)}")
    assert sorted(done.stdout.splitlines()) == [f"2 200 {16 * MIB} 0"] * 4 + [f"2 200 8 {16 * MIB}"] * 4


def test_a_client_that_never_reads_its_acknowledgements_is_not_read_from(daemon, box):
    pings = (b"\0\0\x08\x06\0\0\0\0\0" + bytes(8)) * 4096
    with Http2Client.to(box, "terminated.forge.test") as client:
        client.sock.settimeout(2)
        with pytest.raises(TimeoutError):
            for _ in range(64 * MIB // len(pings)):
                client.sock.sendall(pings)
        assert box.get("https://terminated.forge.test/").status == 200


def test_resetting_a_stream_that_has_been_answered_is_not_counted(daemon, box, nginx):
    """gRPC clients do so whenever the server ends a call before they have."""
    with Http2Client.to(box, "terminated.forge.test") as client:
        for _ in range(6 * limits.HTTP2_RESET_BURST // 25):
            for number in [client.start("POST", "/", end=False) for _ in range(25)]:
                assert client.finish(number).ended
                client.protocol.reset_stream(number, ErrorCodes.CANCEL)
        assert client.request("GET", "/").body == b"hello"
    assert not daemon.violations()


@both_routes
def test_writes_that_a_goaway_left_out_are_sent_again_and_arrive_once(box, nginx, host):
    with Http2Client.to(box, host) as client:
        for _ in range(10):
            burst = [client.start("POST", "/") for _ in range(20)]
            assert [bytes(client.finish(number).body) for number in burst] == [b"hello"] * 20
    eventually(lambda: len(nginx()) == 200)


@both_routes
@pytest.mark.parametrize(
    ("code", "refusals", "size", "status", "attempts"),
    [
        (ErrorCodes.REFUSED_STREAM, 2, 5, 200, 3),
        (ErrorCodes.REFUSED_STREAM, 1, limits.REPLAY_BYTES, 200, 2),
        (ErrorCodes.REFUSED_STREAM, 1, limits.REPLAY_BYTES + 1, 502, 1),
        (ErrorCodes.REFUSED_STREAM, 100, 5, 502, limits.SEND_ATTEMPTS),
        (ErrorCodes.INTERNAL_ERROR, 1, 5, 502, 1),
    ],
)
def test_a_write_is_sent_again_only_if_the_server_did_not_take_it(
    daemon, box, world, host, code, refusals, size, status, attempts
):
    arrived, body = [], (BLOCK * 2)[:size]

    def respond(protocol, number, received):
        arrived.append(received)
        if len(arrived) <= refusals:
            protocol.reset_stream(number, code)
        else:
            protocol.send_headers(number, [(":status", "200")], end_stream=True)

    tls = world.server_context()
    tls.set_alpn_protocols(["h2"])
    world.tcp_server(lambda sock: serve_http2(sock, respond), 443, tls=tls, name=host)
    with Http2Client.to(box, host) as client:
        assert client.request("POST", "/", body=body).status == status
    assert arrived == [body] * attempts
    sent = len(f"POSThttps://{host}/") + size
    eventually(lambda: [outcome["bytes_sent"] for outcome in daemon.outcomes()] == [sent] * attempts)


@pytest.mark.exec("serve")
def test_more_connections_do_not_buy_a_sandbox_more_streams_or_memory(daemon, box, world):
    proxy = daemon.pids()["proxy"]
    before = peak_memory(proxy)
    with contextlib.ExitStack() as clients:
        for _ in range(limits.HTTP2_SANDBOX_STREAMS // limits.HTTP2_STREAMS):
            sock = box.connect("headers.forge.test", 80)
            client = clients.enter_context(Http2Client(sock, "headers.forge.test", "http"))
            client.protocol.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})  # so no refusal can end
            client.receive()
            for _ in range(limits.HTTP2_STREAMS):
                number = client.start("POST", "/", [("x-sudo", "1")], end=False)
                client.until(lambda client=client, number=number: client.streams[number].headers)
                client.send(number, BLOCK[: client.protocol.remote_settings.initial_window_size], end=False)
        assert peak_memory(proxy) - before < 2 * limits.HTTP2_SANDBOX_STREAMS * 64 * 1024

        with Http2Client.to(box, "terminated.forge.test") as surplus:
            assert surplus.finish(surplus.start("GET", "/")).reset == ErrorCodes.REFUSED_STREAM
        eventually(lambda: any("HTTP/2 streams open" in record["reason"] for record in daemon.violations()))
        assert not world.forge.connections
        with Http2Client.to(daemon.sandbox(), "terminated.forge.test") as neighbour:
            assert neighbour.request("GET", "/").status == 200
    with Http2Client.to(box, "terminated.forge.test") as client:
        eventually(lambda: client.finish(client.start("GET", "/")).ended)


def test_busy_streams_get_large_windows_while_the_sandboxs_share_lasts(box, world):
    world.forge.routes["/up"] = lambda request: request.reply(b"%d" % len(request.rfile.read(MIB)))
    growth = limits.HTTP2_WINDOW_BYTES - limits.HTTP2_FIRST_WINDOW_BYTES
    lent = limits.HTTP2_SANDBOX_WINDOW_BYTES // growth

    def upload_a_little(client):
        number = client.start("PUT", "/up", [("content-length", str(MIB))], end=False)
        client.send(number, BLOCK[:40_000], end=False)
        client.until(lambda: client.protocol.local_flow_control_window(number) >= limits.HTTP2_FIRST_WINDOW_BYTES)
        return number, client.protocol.local_flow_control_window(number) > limits.HTTP2_FIRST_WINDOW_BYTES

    with Http2Client.to(box, "terminated.forge.test") as one, Http2Client.to(box, "preferred.forge.test") as two:
        wide = [upload_a_little(one) for _ in range(lent)]
        assert all(widened for _, widened in wide)
        narrow, widened = upload_a_little(two)
        assert not widened
        for client, number in [(two, narrow), (one, wide[0][0])]:
            client.send(number, BLOCK[40_000:])
            assert client.finish(number).body == b"%d" % MIB
        eventually(lambda: upload_a_little(two)[1])
