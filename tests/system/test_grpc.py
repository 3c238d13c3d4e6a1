"""grpcio at both ends, through each lane."""

import json
import sys
import sysconfig
import time

import pytest

from tests.lab.daemon import TOKEN
from tests.lab.programs import running
from tests.lab.world import SPARE

SERVER = """
import sys, grpc
from concurrent.futures import ThreadPoolExecutor

def note(context):
    with open(sys.argv[3], "a") as log:
        print(dict(context.invocation_metadata()).get("authorization"), file=log)

def unary(request, context):
    note(context)
    context.set_trailing_metadata([("x-length", str(len(request)))])
    return request.upper()

def both_ways(requests, context):
    note(context)
    yield from (request.upper() for request in requests)
    context.abort(grpc.StatusCode.DATA_LOSS, "that was all")

def failing(request, context):
    note(context)
    context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

server = grpc.server(ThreadPoolExecutor(4))
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", {
    "Unary": grpc.unary_unary_rpc_method_handler(unary),
    "Admin": grpc.unary_unary_rpc_method_handler(unary),
    "Failing": grpc.unary_unary_rpc_method_handler(failing),
    "BothWays": grpc.stream_stream_rpc_method_handler(both_ways),
})])
pem = open(sys.argv[2], "rb").read()
server.add_secure_port(sys.argv[1], grpc.ssl_server_credentials([(pem, pem)]))
server.start()
server.wait_for_termination()
"""

CLIENT = """
import json, queue, sys, grpc

channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials())

def status(work):
    try:
        work()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"

reply, call = channel.unary_unary("/test.Echo/Unary").with_call(b"a" * 3_000_000, timeout=30)
outbox, answers = queue.Queue(), []
replies = channel.stream_stream("/test.Echo/BothWays")(iter(outbox.get, None), timeout=30)
for word in (b"one", b"two"):  # each is answered before the next is sent
    outbox.put(word)
    answers.append(next(replies).decode())
outbox.put(None)
print(json.dumps({
    "unary": [reply == b"A" * 3_000_000, dict(call.trailing_metadata())["x-length"]],
    "both ways": [*answers, status(lambda: next(replies))],
    "failing": status(lambda: channel.unary_unary("/test.Echo/Failing")(b"", timeout=30)),
    "admin": status(lambda: channel.unary_unary("/test.Echo/Admin")(b"", timeout=30)),
}))
"""

RULES = {
    "tunnelled": "{name: echo, hosts: [grpc.forge.test]}",
    "terminated": "{name: echo, hosts: [grpc.forge.test], when: '!request.path.endsWith(\"Admin\")'}",
    "brokered": "{name: echo, hosts: [grpc.forge.test], when: '!request.path.endsWith(\"Admin\")', credential: forge}",
}


@pytest.mark.parametrize("lane", RULES)
def test_unary_and_two_way_calls_work_and_their_status_arrives(gatekeeper, world, tmp_path, lane):
    config = gatekeeper.config(f"""
        credentials:
          forge: {{from: env:FORGE_TOKEN, hosts: [grpc.forge.test]}}
        rules: [{RULES[lane]}]
    """)
    pem, log = tmp_path / "server.pem", tmp_path / "calls"
    pem.write_bytes(world.authority.issue(["grpc.forge.test"], time.time()))
    world.dns.zone["grpc.forge.test"] = [SPARE]
    packages = sysconfig.get_path("purelib")
    python = [f"--ro={sys.base_prefix}", f"--ro={packages}", f"--env=PYTHONPATH={packages}", "--", sys._base_executable]

    with running(world, 443, sys.executable, "-c", SERVER, f"{SPARE}:443", pem, log):
        done = gatekeeper("run", "-c", config, *python, "-c", CLIENT, "grpc.forge.test")

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "unary": [True, "3000000"],
        "both ways": ["ONE", "TWO", "DATA_LOSS"],
        "failing": "NOT_FOUND",
        "admin": "OK" if lane == "tunnelled" else "PERMISSION_DENIED",
    }
    credential = f"Bearer {TOKEN}" if lane == "brokered" else "None"
    assert log.read_text().splitlines() == [credential] * (4 if lane == "tunnelled" else 3)
    assert {record["kind"] for record in gatekeeper.crossings(decision="allow")} == {
        "tls" if lane == "tunnelled" else "http"
    }
