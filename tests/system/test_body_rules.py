"""Rules that read JSON or GraphQL, on the wire."""

import json

import pytest

from tests.lab.approvals import refused
from tests.lab.sandbox import read_reply

CONFIG = """
    max_parsed_body: 300K
    credentials:
      forge: {from: env:FORGE_TOKEN, hosts: [brokered.forge.test]}
    rules:
      - &chat {name: bare, hosts: [bare.forge.test], paths: [/chat], when: 'request.json.model == "small"', http2: true}
      - {<<: *chat, name: brokered, hosts: [brokered.forge.test], credential: forge}
      - {name: uploads, hosts: ["*.forge.test"], paths: [/upload]}
      - {name: queries, hosts: ["*.forge.test"], paths: [/graphql], when: 'graphql.operation == "query"'}
      - {name: never, hosts: ["*.forge.test"], methods: [PUT], action: deny}
"""
JSON = {"Content-Type": "application/json"}

pytestmark = pytest.mark.parametrize("host", ["https://bare.forge.test", "https://brokered.forge.test"])


def test_a_body_is_read_only_where_a_rule_needs_it(serve, world, host):
    box = serve(CONFIG).sandbox()
    large = json.dumps({"model": "small", "text": "x" * 400_000}).encode()
    for body in (b'{"model": "large"}', b'{"model": "large", "model": "small"}', b"{", b"", large, iter([large])):
        assert refused(box.request("POST", f"{host}/chat", JSON, body))
    assert "max_parsed_body" in box.request("POST", f"{host}/chat", JSON, large).json["reason"]
    with box.open(host) as sock:
        head = f"PUT /chat HTTP/1.1\r\nHost: {host[8:]}\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
        sock.sendall(head.encode())
        assert refused(read_reply(sock))
    assert world.forge.connections == []

    fitting = b'{ "model":\t"sm\\u0061ll", "text": "' + b"x" * 290_000 + b'" }'
    assert box.request("POST", f"{host}/chat", JSON, fitting).status == 200
    assert box.request("POST", f"{host}/chat", JSON, iter([fitting[:9], fitting[9:]])).status == 200
    assert box.request("POST", f"{host}/upload", JSON, large).status == 200
    assert [seen.body for seen in world.forge.requests] == [fitting, fitting, large]


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_curl_is_judged_by_what_it_posts(serve, world, host, version):
    daemon = serve(CONFIG)
    box = daemon.sandbox()

    def status(path, *arguments):
        return box.curl(
            version, "-o/dev/null", "-w%{http_code}", "-HExpect: 100-continue", *arguments, host + path
        ).stdout

    assert status("/chat", "-d", '{"model": "large"}') == "403"
    assert status("/graphql", "-d", '[{"query": "{a}"}, {"query": "mutation {query: wipe}"}]') == "403"
    assert status("/graphql", "-G", "--data-urlencode", "query=mutation {wipe}") == "403"
    assert world.forge.connections == []
    assert daemon.violations()[1]["graphql"] == ["query a", "mutation wipe"]
    assert status("/chat", "-d", '{"model": "small"}') == "200"
    assert status("/graphql", "-d", '[{"query": "{a}"}, {"query": "query {mutation: b}"}]') == "200"
    assert status("/graphql", "-G", "--data-urlencode", "query={a}") == "200"
    assert len(world.forge.requests) == 3
