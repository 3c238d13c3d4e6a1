"""Chaining through tinyproxy, with authentication."""

import re

import pytest

from tests.lab.daemon import TOKEN
from tests.lab.programs import running
from tests.lab.waiting import eventually
from tests.lab.world import NAME_SERVER, OPENED, SPARE

PASSWORD = "corporate-canary-password"


@pytest.fixture
def proxied(world, tmp_path):
    """Gives a function that lists the requests that the corporate proxy was sent."""
    log = tmp_path / "tinyproxy.log"
    (tmp_path / "tinyproxy.conf").write_text(
        f'Listen {SPARE}\nPort 3128\nLogFile "{log}"\nLogLevel Connect\nBasicAuth agent {PASSWORD}\n'
    )
    world.dns.zone["proxy.corp.test"] = [SPARE]
    with running(world, 3128, "tinyproxy", "-d", "-c", tmp_path / "tinyproxy.conf"):
        yield lambda: re.findall(r"Request \(file descriptor \d+\): (\S+ \S+)", log.read_text())


@pytest.fixture
def start(serve, world):
    def start(lookup, password=PASSWORD, nameserver=NAME_SERVER, proxy="proxy.corp.test"):
        config = f"""
            upstream:
              nameservers: [{nameserver}]
              ca_files: [{world.root_file}]
              private: [{OPENED}]
              metadata: [{world.cloud.address}]
              proxy:
                url: http://{proxy}:3128
                username: agent
                password: env:PROXY_PASSWORD
                bypass: ["*.other.test"]
                lookup: {lookup}
            credentials:
              forge: {{from: env:FORGE_TOKEN, hosts: [api.forge.test]}}
            rules:
              - {{name: open, hosts: [docs.forge.test, www.other.test, intranet.test, cloud.test, 10.0.0.5]}}
              - {{name: api, hosts: [api.forge.test], methods: [GET], credential: forge}}
              - {{name: raw, hosts: [raw.forge.test], ports: [2525], protocol: tcp}}
        """
        return serve(config, env={"PROXY_PASSWORD": password})

    return start


def use_every_lane(box, world):
    world.tcp_server(lambda connection: connection.sendall(b"banner"), 2525)
    for url in (
        "https://docs.forge.test/",
        "http://docs.forge.test/x",
        "https://api.forge.test/",
        "https://www.other.test/",
    ):
        assert box.get(url).body.startswith(b"hello")
    with box.connect("raw.forge.test", 2525) as sock:
        assert sock.recv(100) == b"banner"
    assert [request.headers["Authorization"] for request in world.forge.requests] == [None, None, f"Bearer {TOKEN}"]
    assert not any(request.headers["Proxy-Authorization"] for request in world.forge.requests)


def test_by_default_the_proxy_is_given_an_address_that_was_vetted(start, proxied, world):
    box = start("local").sandbox()
    use_every_lane(box, world)
    assert [box.get(url).status for url in ("http://intranet.test/", "http://cloud.test/")] == [403, 403]
    forge = f"CONNECT {world.forge.address}"
    eventually(lambda: proxied() == [f"{forge}:443", f"{forge}:80", f"{forge}:443", f"CONNECT {SPARE}:2525"])
    assert not world.intranet.connections and not world.cloud.connections


def test_with_lookup_proxy_it_is_given_names_and_only_literal_addresses_are_vetted(start, proxied, world):
    daemon = start("proxy")
    box = daemon.sandbox()
    use_every_lane(box, world)
    assert box.get("http://10.0.0.5/").status == 403
    assert box.request("TRACE", "http://docs.forge.test/").status == 403
    expected = [
        "CONNECT docs.forge.test:443",
        "GET http://docs.forge.test/x",
        "CONNECT api.forge.test:443",
        "CONNECT raw.forge.test:2525",
    ]
    eventually(lambda: proxied() == expected)
    assert not world.intranet.connections
    assert PASSWORD not in (daemon.state / "audit.jsonl").read_text() + box.sh("env").stdout


def test_a_host_without_outside_dns_is_told_how_to_cope(start, proxied, gatekeeper):
    daemon = start("local", nameserver=SPARE, proxy=SPARE)
    reply = daemon.sandbox().get("https://api.forge.test/")
    assert (reply.status, "lookup: proxy" in reply.json["reason"], proxied()) == (502, True, [])
    daemon.process.terminate()
    daemon.process.wait()
    assert start("proxy", nameserver=SPARE, proxy=SPARE).sandbox().get("https://api.forge.test/").status == 200


@pytest.mark.parametrize("lookup", ["local", "proxy"])
def test_a_wrong_password_is_a_502_and_nothing_goes_direct(start, proxied, world, lookup):
    box = start(lookup, password="not-the-password").sandbox()
    reply = box.get("https://api.forge.test/")
    assert (reply.status, "corporate proxy" in reply.json["reason"]) == (502, True)
    assert box.get("http://docs.forge.test/").status in (401, 502)  # tinyproxy says 401 where others say 407
    assert not world.forge.connections


@pytest.mark.parametrize("host", ["docs.forge.test", "api.forge.test"])
def test_a_sandbox_that_ends_while_connect_is_unanswered_leaves_a_record(start, world, host):
    requests = []

    def never_answer(connection):
        requests.append(connection.recv(4096))
        connection.recv(1)

    world.tcp_server(never_answer, 3128)
    daemon = start("proxy", proxy=SPARE)
    box = daemon.sandbox()
    box.sh(f"curl -s https://{host}/ >/dev/null 2>&1 &")
    assert eventually(lambda: requests)[0].startswith(f"CONNECT {host}:443 ".encode())
    box.end()
    assert [(record["host"], record["decision"]) for record in daemon.crossings()] == [(host, "allow")]
    assert "sandbox ended" in daemon.outcomes()[0]["error"]
