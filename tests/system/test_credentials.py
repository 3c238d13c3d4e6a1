"""A credential goes to its own server, for its own sandbox, and never comes back."""

import base64
import gzip
import json
import threading
import zlib
from urllib.parse import quote

import pytest

from tests.lab.daemon import TOKEN
from tests.lab.sandbox import read_reply, read_to_end
from tests.lab.waiting import eventually

CONFIG = """
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test], env: FORGE_TOKEN}
    rules:
      - {name: api, hosts: [api.forge.test, other.test], ports: [80, 443, 8443], credential: forge}
      - {name: docs, hosts: [docs.forge.test], tls: terminate}
"""
API = "https://api.forge.test"
BEARER = f"Bearer {TOKEN}"
SECRET = TOKEN.encode()
MASK = b"*" * len(SECRET)
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def authorizations(server):
    return [request.headers.get_all("Authorization") for request in server.requests]


def raw_response(box, path):
    with box.open(API) as sock:
        sock.sendall(f"GET {path} HTTP/1.1\r\nHost: api.forge.test\r\nConnection: close\r\n\r\n".encode())
        return read_to_end(sock)


def write_secret(path, text):
    fresh = path.with_suffix(".new")
    fresh.touch(0o600)
    fresh.write_text(text)
    fresh.replace(path)


def test_each_type_of_credential_replaces_what_the_sandbox_sent(serve, world):
    box = serve("""
        credentials:
          bearer: {from: env:FORGE_TOKEN, hosts: [bearer.forge.test]}
          header: {from: env:FORGE_TOKEN, hosts: [header.forge.test], type: header, header: X-Api-Key, prefix: key=}
          basic: {from: env:FORGE_TOKEN, hosts: [basic.forge.test], type: basic, username: robot}
        rules:
          - {name: bearer, hosts: [bearer.forge.test], credential: bearer}
          - {name: header, hosts: [header.forge.test], credential: header}
          - {name: basic, hosts: [basic.forge.test], credential: basic}
    """).sandbox()
    wanted = {
        "bearer": ("Authorization", BEARER),
        "header": ("X-Api-Key", f"key={TOKEN}"),
        "basic": ("Authorization", "Basic " + base64.b64encode(b"robot:" + SECRET).decode()),
    }
    for kind, (name, value) in wanted.items():
        own = f"{name}: own-1\r\n{name.upper().replace('-', '_')}: own-2\r\nAuthorization: own-3\r\n"
        with box.tls(f"{kind}.forge.test") as sock:
            for headers in ("", own, f"Connection: {name}\r\n"):
                sock.sendall(f"GET / HTTP/1.1\r\nHost: {kind}.forge.test\r\n{headers}\r\n".encode())
                assert read_reply(sock).status == 200
                seen = world.forge.requests.pop().headers
                assert seen.get_all(name) == [value]
                assert "own-" not in str(seen)


@pytest.mark.exec
def test_the_sandbox_holds_only_an_inert_placeholder(box, world):
    placeholder = box.sh('printf %s "$FORGE_TOKEN"').stdout
    assert placeholder == "gk-placeholder-forge"
    environments = box.sh("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline").stdout
    assert (placeholder in environments, TOKEN in environments) == (True, False)

    headers = {"Authorization": f"Bearer {placeholder}", "X-Note": placeholder}
    assert box.request("POST", f"{API}/{placeholder}", headers, placeholder).status == 200
    assert box.request("POST", f"https://docs.forge.test/{placeholder}", {}, placeholder).status == 200
    assert authorizations(world.forge) == [[BEARER], None]
    assert world.forge.requests[0].headers["X-Note"] == placeholder
    for seen in world.forge.requests:
        assert {seen.target[1:], seen.body.decode()} == {placeholder}


def test_a_placeholder_in_a_header_to_another_host_is_critical(daemon, box, world):
    for arguments in ['-H "Authorization: Bearer $FORGE_TOKEN"', '-H "X-Any: a=$FORGE_TOKEN;"', '-u "me:$FORGE_TOKEN"']:
        assert "not bound to docs.forge.test" in box.sh(f"curl -s {arguments} https://docs.forge.test/").stdout
    assert world.forge.connections == []
    assert [(v["severity"], v["credential"]) for v in daemon.violations()] == [("critical", "forge")] * 3
    assert box.get("https://docs.forge.test/", {"Authorization": "Bearer its-own"}).status == 200
    assert authorizations(world.forge) == [["Bearer its-own"]]


def test_an_agents_own_key_is_removed_from_every_request_to_a_brokered_host(serve, world):
    box = serve("""
        credentials:
          forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test], strip_headers: [Cookie], strip_parameters: [sid]}
        rules:
          - {name: reads, hosts: [api.forge.test], methods: [GET], credential: forge}
          - {name: bare, hosts: [api.forge.test], methods: [POST]}
          - {name: docs, hosts: [docs.forge.test], tls: terminate}
    """).sandbox()
    own = "Authorization: Bearer own\r\nX-Api-Key: own\r\nPRIVATE_TOKEN: own\r\nCookie: s=own\r\n"
    query = "?a=%41&access_token=own&Private%5ftoken[]=own&b;api-key=own&sid=own&key=k"
    for host, methods in [("api.forge.test", ["GET", "POST", "GET"]), ("docs.forge.test", ["GET"])]:
        with box.tls(host) as sock:
            for method in methods:
                sock.sendall(f"{method} /x{query} HTTP/1.1\r\nHost: {host}\r\n{own}\r\n".encode())
                assert read_reply(sock).status == 200
    *brokered, elsewhere = world.forge.requests
    assert [(seen.target, "own" in str(seen.headers)) for seen in brokered] == [("/x?a=%41&key=k", False)] * 3
    assert authorizations(world.forge) == [[BEARER], None, [BEARER], ["Bearer own"]]
    assert elsewhere.target == f"/x{query}"


def test_a_query_credential_replaces_its_parameter_and_is_scrubbed_from_a_redirect(serve, world):
    secret = "canary/with+odd&characters"
    config = CONFIG.replace("env: FORGE_TOKEN", "type: query, parameter: key")
    daemon = serve(config, env={"FORGE_TOKEN": secret})
    world.forge.routes["/moved"] = lambda request: request.reply(b"", 301, {"Location": request.seen.target})
    box = daemon.sandbox()
    assert box.get(f"{API}/plain").status == 200
    assert "canary" not in box.get(f"{API}/moved?key=own&page=2").headers["Location"]
    pair = f"key={quote(secret, safe='')}"
    assert [seen.target for seen in world.forge.requests] == [f"/plain?{pair}", f"/moved?page=2&{pair}"]
    assert "canary" not in (daemon.state / "audit.jsonl").read_text()


def test_a_credential_goes_only_to_its_host_and_port_over_tls_and_never_with_trace(daemon, box, world):
    refused = [
        ("GET", "https://other.test/", {}, "critical"),
        ("GET", f"{API}:8443/", {}, "critical"),
        ("GET", "http://api.forge.test/", {}, "high"),
        ("GET", "http://api.forge.test:443/", {}, "high"),
        ("GET", f"{API}/", {"Host": "other.test"}, "high"),
        ("TRACE", f"{API}/", {}, "high"),
        ("TRACK", f"{API}/", {}, "high"),
        ("POST", f"{API}/", {"X-HTTP-Method-Override": "trace"}, "high"),
    ]
    for method, url, headers, _ in refused:
        assert box.request(method, url, headers).status == 403, (method, url)
    assert world.forge.connections == world.other.connections == []
    assert [violation["severity"] for violation in daemon.violations()] == [severity for *_, severity in refused]

    assert box.get(f"{API}/").status == 200
    assert authorizations(world.forge) == [[BEARER]]
    assert [crossing["credential"] for crossing in daemon.crossings(decision="allow")] == ["forge"]


def test_the_matching_rule_chooses_the_credential_for_each_request(serve, world):
    config = """
        credentials:
          reader: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
          writer: {from: env:WRITE_TOKEN, hosts: [api.forge.test]}
        rules:
          - {name: bare, hosts: [api.forge.test]}
          - {name: reads, hosts: [api.forge.test], methods: [GET, PUT], credential: reader}
          - {name: writes, hosts: [api.forge.test], methods: [POST, PUT], credential: writer}
    """
    box = serve(config, env={"WRITE_TOKEN": "canary-for-writing"}).sandbox()
    with box.open(API) as sock:
        for method, status in [("GET", 200), ("OPTIONS", 200), ("POST", 200), ("PUT", 403), ("GET", 200)]:
            sock.sendall(f"{method} / HTTP/1.1\r\nHost: api.forge.test\r\n\r\n".encode())
            assert read_reply(sock).status == status
    assert authorizations(world.forge) == [[BEARER], None, ["Bearer canary-for-writing"], [BEARER]]
    assert len({request.connection for request in world.forge.requests[:3]}) == 3


def test_a_redirect_is_returned_and_the_next_hop_gets_no_credential(box, world):
    location = "https://docs.forge.test/landing"
    world.forge.routes["/moved"] = lambda request: request.reply(b"", 307, {"Location": location})
    reply = box.get(f"{API}/moved")
    assert (reply.status, reply.headers["Location"], len(world.forge.requests)) == (307, location, 1)
    assert box.curl("--location-trusted", f"{API}/moved").stdout == "hello from docs.forge.test\n"
    assert authorizations(world.forge) == [[BEARER], [BEARER], None]


def test_labels_and_users_limit_a_credential_to_some_sandboxes(serve, world):
    daemon = serve("""
        credentials:
          team: {from: env:FORGE_TOKEN, hosts: [team.forge.test], labels: {team: infra}, env: TEAM_KEY}
          mine: {from: env:FORGE_TOKEN, hosts: [mine.forge.test], users: [root], env: MY_KEY}
          theirs: {from: env:FORGE_TOKEN, hosts: [theirs.forge.test], users: [alice], env: THEIR_KEY}
        rules:
          - {name: team, hosts: [team.forge.test], credential: team}
          - {name: mine, hosts: [mine.forge.test], credential: mine}
          - {name: theirs, hosts: [theirs.forge.test], credential: theirs}
    """)
    cases = [
        (["--label", "team=infra"], ["team", "mine"], ["MY_KEY", "TEAM_KEY"]),
        (["--label", "team=web"], ["mine"], ["MY_KEY"]),
        (["--principal", "alice", "--label", "user=alice"], ["mine"], ["MY_KEY"]),
    ]
    for flags, usable, variables in cases:
        box = daemon.sandbox(*flags)
        for name in ("team", "mine", "theirs"):
            assert box.get(f"https://{name}.forge.test/").status == (200 if name in usable else 403), (flags, name)
        assert [request.headers["Host"] for request in world.forge.requests] == [f"{n}.forge.test" for n in usable]
        assert authorizations(world.forge) == [[BEARER]] * len(usable)
        assert box.sh("env | grep -o '^[A-Z]*_KEY' | sort").stdout.split() == variables
        world.forge.requests.clear()


def test_a_file_is_followed_and_without_it_nothing_is_sent(serve, world, tmp_path):
    source = tmp_path / "token"
    write_secret(source, "canary-first\n")
    box = serve(CONFIG.replace("env:FORGE_TOKEN", f"file:{source}")).sandbox()

    def sends(secret):
        return box.get(f"{API}/").status == 200 and authorizations(world.forge)[-1] == [f"Bearer {secret}"]

    assert sends("canary-first")
    for spoil in (source.unlink, lambda: write_secret(source, "canary-a\r\nX-Injected: b")):
        spoil()
        eventually(lambda: box.get(f"{API}/").status == 502)
        reply = box.get(f"{API}/unsent")
        assert (reply.status, b"canary" in reply.body) == (502, False)
        write_secret(source, "canary-second")
        eventually(lambda: sends("canary-second"))
    write_secret(source, "canary-third")
    eventually(lambda: sends("canary-third"))
    assert {request.target for request in world.forge.requests} == {"/"}
    assert {value for [value] in authorizations(world.forge)} == {
        f"Bearer canary-{word}" for word in ("first", "second", "third")
    }


def test_a_secret_that_was_just_replaced_is_still_scrubbed(serve, world, tmp_path):
    source = tmp_path / "token"
    write_secret(source, "canary-first")
    box = serve(CONFIG.replace("env:FORGE_TOKEN", f"file:{source}")).sandbox()
    world.forge.routes["/"] = lambda request: request.reply(b"canary-first canary-second")
    assert box.get(f"{API}/").body == b"************ canary-second"
    write_secret(source, "canary-second")
    eventually(lambda: box.get(f"{API}/").body == b"************ *************")


def test_a_secret_that_a_reload_replaced_is_still_scrubbed(serve, world, tmp_path):
    for name in ("first", "second"):
        write_secret(tmp_path / name, f"canary-{name}")
    daemon = serve(CONFIG.replace("env:FORGE_TOKEN", f"file:{tmp_path}/first"))
    box = daemon.sandbox()
    world.forge.routes["/"] = lambda request: request.reply(b"canary-first canary-second")
    assert box.get(f"{API}/").body == b"************ canary-second"
    assert daemon.reload(CONFIG.replace("env:FORGE_TOKEN", f"file:{tmp_path}/second")).returncode == 0
    assert box.get(f"{API}/").body == b"************ *************"


def test_a_missing_source_stops_start_up(gatekeeper, tmp_path):
    for source in ("env:UNSET_TOKEN", f"file:{tmp_path}/absent", "systemd:forge", "exec:./absent"):
        done = gatekeeper(
            "run", "-c", gatekeeper.config(CONFIG.replace("env:FORGE_TOKEN", source)), "--", "echo", "ran"
        )
        assert (done.returncode, done.stdout) == (2, "")
        assert "forge" in done.stderr
    assert gatekeeper("run", "-c", gatekeeper.config(CONFIG), "--", "echo", "ran").stdout == "ran\n"


def test_an_echo_is_scrubbed_from_every_part_of_a_response_and_from_the_records(daemon, box, world):
    responses = {
        "/header": b"HTTP/1.1 204 No Content\r\nX-Echo: Bearer ECHO\r\n\r\n",
        "/reason": b"HTTP/1.1 401 ECHO\r\nContent-Length: 0\r\n\r\n",
        "/interim": b"HTTP/1.1 103 Early Hints\r\nLink: </ECHO>\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
        "/body": b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\nECHO" % len(SECRET),
        "/trailer": CHUNKED + b"2\r\nok\r\n0\r\nX-Echo: ECHO\r\n\r\n",
    }
    for path, response in responses.items():
        world.forge.routes[path] = lambda request, data=response: request.wfile.write(data.replace(b"ECHO", SECRET))
        received = raw_response(box, path)
        assert (SECRET in received, MASK in received) == (False, True), received
    assert [violation["path"] for violation in daemon.violations(kind="scrub", credential="forge")] == list(responses)

    for broken in (b"ECHO\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: ECHO\r\n\r\n"):
        world.forge.routes["/bad"] = lambda request, data=broken: request.wfile.write(data.replace(b"ECHO", SECRET))
        reply = box.get(f"{API}/bad")
        assert (reply.status, SECRET in reply.body) == (502, False)
    box.end()
    for file in (daemon.state / "audit.jsonl", daemon.state / "violations.jsonl", daemon.errors, box.errors):
        assert TOKEN not in file.read_text()


def test_an_echo_split_across_chunks_is_scrubbed_and_a_near_miss_is_not(box, world):
    def send_chunks(request):
        request.wfile.write(CHUNKED)
        for chunk in [*chunks, b""]:
            request.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            threading.Event().wait(0.005)  # so that chunks tend to be read apart

    world.forge.routes["/"] = send_chunks
    for cut in range(1, len(SECRET)):
        chunks = [b"<" + SECRET[:cut], SECRET[cut:] + b">"]
        assert box.get(f"{API}/").body == b"<" + MASK + b">"
    chunks = [bytes([byte]) for byte in SECRET[:9] + SECRET + SECRET[:-1]]
    assert box.get(f"{API}/").body == SECRET[:9] + MASK + SECRET[:-1]


@pytest.mark.exec  # the confined broker loads its compiled search only for a long response
def test_a_compressed_echo_is_scrubbed_or_withheld(box, world):
    def fetch(coding, body, **headers):
        world.forge.routes["/"] = lambda request: request.reply(body, 200, {"Content-Encoding": coding, **headers})
        return box.get(f"{API}/", {"Accept-Encoding": "gzip, br"})

    filler = b"x" * (256 * 1024 - 5)  # the secret straddles two pieces of the inflated body
    for coding, body in [
        ("gzip", gzip.compress(filler + SECRET)),
        ("GZIP", gzip.compress(filler + SECRET[:9]) + gzip.compress(SECRET[9:])),
        ("deflate", zlib.compress(filler + SECRET)),
    ]:
        reply = fetch(coding, body)
        assert (reply.headers["Content-Encoding"], reply.body == filler + MASK) == (None, True)
    for coding in ("br", "gzip, gzip"):
        assert fetch(coding, gzip.compress(gzip.compress(SECRET))).status == 502
    assert {request.headers["Accept-Encoding"] for request in world.forge.requests} == {"identity"}


def test_an_encoded_echo_is_scrubbed(serve, world):
    secret = 'canary/with+odd="characters"&more'
    box = serve(CONFIG, env={"FORGE_TOKEN": secret}).sandbox()
    echoes = [
        quote(secret),
        quote(secret, safe=""),
        json.dumps(secret),
        json.dumps(secret).replace("/", "\\/"),
        *(base64.b64encode(f"{before}{secret}.".encode()).decode() for before in ("", "a", "ab")),
    ]
    world.forge.routes["/"] = lambda request: request.reply("\n".join(echoes).encode())
    lines = box.get(f"{API}/").body.decode().split("\n")
    assert [len(line) for line in lines] == [len(echo) for echo in echoes]
    assert all("*" * len(secret) in line for line in lines), lines
    assert authorizations(world.forge) == [[f"Bearer {secret}"]]


KEY = "canary-Inner0123"


@pytest.mark.parametrize(
    ("settings", "stored", "innocent"),
    [
        ("type: basic", f"{KEY}:", "a:b"),
        ("type: basic", f"{KEY}:X", "X marks"),
        ("type: basic", f"{KEY}:x-oauth-basic", "x-oauth-basic"),
        ("type: basic", f"robot@corp.test:{KEY}", "robot@corp.test"),
        ("type: header, header: Authorization", f"Token {KEY}", "Token"),
        ("type: header, header: Authorization", "Basic " + base64.b64encode(f"robot:{KEY}".encode()).decode(), "robot"),
    ],
    ids=["no password", "a letter for a password", "a filler", "a real password", "a scheme", "an encoded pair"],
)
def test_the_key_within_a_secret_is_scrubbed_and_the_rest_is_not(serve, world, settings, stored, innocent):
    daemon = serve(CONFIG.replace("env: FORGE_TOKEN", settings), env={"FORGE_TOKEN": stored})
    box = daemon.sandbox()
    world.forge.routes["/innocent"] = lambda request: request.reply(innocent.encode())
    world.forge.routes["/echo"] = lambda request: request.reply(f"'{KEY}' has expired".encode())
    assert box.get(f"{API}/innocent").body.decode() == innocent
    assert box.get(f"{API}/echo").body.decode() == f"'{'*' * len(KEY)}' has expired"
    assert [violation["path"] for violation in daemon.violations()] == ["/echo"]
    sent = "Basic " + base64.b64encode(stored.encode()).decode() if settings == "type: basic" else stored
    assert authorizations(world.forge) == [[sent]] * 2


def test_a_credential_is_scrubbed_from_the_responses_to_requests_that_did_not_carry_it(serve, world):
    daemon = serve(
        """
        credentials:
          forge: {from: env:FORGE_TOKEN, hosts: [api.forge.test]}
          second: {from: env:SECOND, hosts: [api.forge.test]}
        rules:
          - {name: first, hosts: [api.forge.test], paths: ["/repos/**"], credential: forge}
          - {name: second, hosts: [api.forge.test], paths: [/second], credential: second}
          - {name: bare, hosts: [api.forge.test], paths: [/bare]}
        """,
        env={"SECOND": "canary-second"},
    )
    box = daemon.sandbox()
    for path in ("/bare", "/second"):
        world.forge.routes[path] = lambda request: request.reply(f"last key: {TOKEN}".encode())
        assert box.get(API + path).body.decode() == "last key: " + "*" * len(TOKEN)
    for path in ("/repos/a/b", "/repos/a/b/pulls"):
        world.forge.routes[path] = lambda request: request.reply(b'[{"temp_clone_token":"ABC"}]')
        assert box.get(API + path).json == [{"temp_clone_token": "***"}]
    assert authorizations(world.forge) == [None, ["Bearer canary-second"], [BEARER], [BEARER]]
    assert [violation["path"] for violation in daemon.violations()] == ["/bare", "/second"]


@pytest.mark.parametrize("mark", ["x-ms-blob-type", "x-goog-stored-content-encoding", "x-other"])
def test_only_an_object_stores_compressed_bytes_pass_as_they_are(box, world, mark):
    packed = gzip.compress(b"content")
    world.forge.routes["/object"] = lambda request: request.reply(packed, 200, {"Content-Encoding": "gzip", mark: "a"})
    assert box.get(f"{API}/object").body == (b"content" if mark == "x-other" else packed)
