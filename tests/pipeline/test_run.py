"""The pipeline, with a cancellation, a review or a failure in each turn of the loop that a crossing takes."""

import asyncio
import contextlib
import time
from functools import partial
from types import SimpleNamespace

import pytest
import uvloop

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core.errors import ClientFailed, UpstreamFailed
from gatekeeper.core.pacing import PACER, pause
from gatekeeper.http.exchange import Origin
from gatekeeper.http.http1.server import Http1Server
from gatekeeper.http.http2.server import Http2Server
from gatekeeper.ipc.messages.traffic import Answer, Ask, Dial, Dialled, Spend, Spent, VetHost
from gatekeeper.ipc.wire import CallFailed, Done
from gatekeeper.linux.files import Descriptor
from gatekeeper.net.batching import BUSY_WAKES, current_batcher
from gatekeeper.net.fairness import CpuBudget
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline import active
from gatekeeper.pipeline.run import Pipeline
from gatekeeper.policy import form_overrides
from tests.audit.test_writer import Chain
from tests.lab.http2 import Http2Client
from tests.net.sockets import arrived, pair, receive, turns
from tests.policy.judging import policy_of

POST = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 2\r\n\r\nhi"
LONG_POST = POST.replace(b"Length: 2", b"Length: 20002") + bytes(20000)  # a task of its own sends the body
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
PLAIN = "name: api, hosts: a.test"
EVERY_STEP = "name: api, hosts: a.test, action: ask, budget: {requests: 9}"


class Control:
    """Grants, pays and dials after a turn of the loop, or raises what `failures` has for a type of message."""

    def __init__(self, failures):
        self.failures, self.servers = failures, []

    async def channel(self):
        return self

    async def call(self, message, *_):
        await turns(1)
        if failure := self.failures.get(type(message)):
            raise failure
        if isinstance(message, Dial):
            near, far = pair()
            self.servers.append(far)
            return Dialled(Descriptor(near.detach()), None)
        granted = Answer("granted", ["0123"], ["reviewer"], "api")
        return {Ask: granted, Spend: Spent(), VetHost: Done()}[type(message)]


@contextlib.asynccontextmanager
async def connected(folder, rule, kind="http", failures=None):
    """A client whose connection a pipeline serves: as HTTP, or as a tunnel."""
    files, control, (inner, client) = Chain(folder), Control(failures or {}), pair()
    policy = policy_of(rule if kind == "http" else f"{rule}, ports: 22, protocol: tcp")
    pipeline = Pipeline(policy, Recorder(files.record_writer, policy.sandbox), control, None)
    if kind == "http":
        stream = await Stream.over(inner, ClientFailed, quotas=pipeline.quotas)
        work = Http1Server(stream, partial(pipeline.handle, Origin("http", "a.test", 80)), pytest.fail).serve()
    else:
        work = pipeline.run(pipeline.crossing_for(inner, "tcp", "a.test", 22))
    serving = asyncio.create_task(pipeline.quotas.cpu.run(work))
    try:
        yield SimpleNamespace(client=client, servers=control.servers, pipeline=pipeline, files=files, serving=serving)
    finally:
        serving.cancel()
        await asyncio.wait([serving])
        await turns(10)
        await pipeline.close()
        for sock in (inner, client, *control.servers):
            sock.close()


async def server(scene, number):
    while len(scene.servers) <= number:
        await turns(1)
    return scene.servers[number]


@contextlib.asynccontextmanager
async def second_request(folder, busy, request=POST):
    """One request has been answered, so there is a connection to the server. The client has just sent another."""
    async with connected(folder, PLAIN) as scene:
        scene.client.send(POST)
        scene.origin = await server(scene, 0)
        assert await receive(scene.origin) == POST
        scene.origin.send(OK)
        assert await receive(scene.client) == OK
        current_batcher().busy = busy
        assert scene.client.send(request) == len(request)
        yield scene


def decisions(files):
    """The decision of each verdict, and `outcome` for the record that ends an allowed crossing."""
    return [record["decision"] if "rule" in record else "outcome" for record in files.read()[0]]


@pytest.mark.parametrize("busy", [0, BUSY_WAKES])
@pytest.mark.parametrize("kind", ["http", "tunnel"])
@pytest.mark.parametrize("rule", [PLAIN, EVERY_STEP], ids=["plain", "asked and charged"])
def test_a_crossing_that_is_cancelled_in_any_turn_leaves_its_records(tmp_path, rule, kind, busy):
    async def play(count):
        (folder := tmp_path / str(count)).mkdir()
        async with connected(folder, rule, kind) as scene:
            current_batcher().busy = busy
            scene.client.send(POST)
            await turns(count)
            has_left = any(map(arrived, scene.servers))
            assert not has_left or decisions(scene.files) == ["allow"]
        return tuple(decisions(scene.files)), has_left

    seen = {uvloop.run(play(count)) for count in range(40)}
    allowed = {(("allow", "outcome"), False), (("allow", "outcome"), True)}
    assert seen == allowed | ({(("ask",), False)} if rule is EVERY_STEP else set())


@pytest.mark.parametrize("kind", ["http", "tunnel"])
@pytest.mark.parametrize(
    ("step", "failure", "status", "recorded"),
    [
        (Ask, CallFailed("control went away"), b"503", ["deny"]),
        (Spend, CallFailed("control went away"), b"503", ["deny"]),
        (Spend, KeyError("a secret"), b"500", ["deny"]),
        (Dial, CallFailed("control went away"), b"503", ["allow", "outcome"]),
        (Dial, UpstreamFailed("no route"), b"502", ["allow", "outcome"]),
    ],
)
def test_a_crossing_that_fails_at_any_step_leaves_its_records(tmp_path, kind, step, failure, status, recorded):
    async def play():
        async with connected(tmp_path, EVERY_STEP, kind, {step: failure}) as scene:
            scene.client.send(POST)
            if kind == "http":
                assert (await receive(scene.client)).split()[1] == status
            else:
                await scene.serving
        return scene

    scene = uvloop.run(play())
    last, cause = scene.files.read()[0][-1], "gatekeeper failed internally" if status == b"500" else str(failure)
    assert (decisions(scene.files), last.get("error", last.get("reason")), scene.servers) == (recorded, cause, [])
    assert last.get("severity") in (None, "low")


@pytest.mark.parametrize("count", range(1, 15))
@pytest.mark.parametrize("is_cut", [True, False])
@pytest.mark.parametrize("busy", [0, BUSY_WAKES])
@pytest.mark.parametrize("sent", [POST, LONG_POST], ids=["short", "long"])
def test_nothing_leaves_once_a_review_has_ended_the_request(tmp_path, count, is_cut, busy, sent):
    async def play():
        async with second_request(tmp_path, busy, sent) as scene:
            await turns(count)
            scene.pipeline.policy.revise(scene.pipeline.policy.compiled, is_cut=is_cut)
            scene.pipeline.active.review()
            before = arrived(scene.origin)
            await turns(20)
            return before, arrived(scene.origin), scene.files.read()[0]

    before, after, records = uvloop.run(play())
    if is_cut:
        assert after == b""
    else:
        assert before + after == sent
    verdicts = [record["decision"] for record in records if "rule" in record]
    assert verdicts.count("deny") == is_cut
    assert verdicts[-1] == ("deny" if is_cut else "allow")


@pytest.mark.parametrize("count", range(1, 15))
def test_a_request_is_not_written_to_a_connection_that_is_known_to_have_spoken(tmp_path, count):
    async def play():
        async with second_request(tmp_path, BUSY_WAKES) as scene:
            [pooled] = scene.pipeline.pool._idle._by_age
            await turns(count)
            is_on_its_way = bool(pooled.writer.backlog or arrived(scene.origin))
            pooled.data_received(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
            if is_on_its_way:
                assert b" 408 " in await receive(scene.client)
                assert len(scene.servers) == 1
                return
            assert await receive(await server(scene, 1)) == POST
            scene.servers[1].send(OK)
            assert await receive(scene.client) == OK
            assert arrived(scene.origin) == b""

    uvloop.run(play())


FORBIDDING = ("name: api, hosts: a.test", "name: no, hosts: a.test, methods: DELETE, action: deny, severity: critical")


@pytest.mark.parametrize("is_cut", [True, False])
@pytest.mark.parametrize(("method", "severity"), [("DELETE", "critical"), ("GET", None)])
@pytest.mark.parametrize("http2", [True, False])
async def test_a_request_that_waits_for_cpu_time_keeps_its_record_and_severity(
    tmp_path, http2, method, severity, is_cut
):
    files, policy, control, (inner, client) = Chain(tmp_path), policy_of(*FORBIDDING), Control({}), pair()
    pipeline = Pipeline(policy, Recorder(files.record_writer, policy.sandbox), control, None)

    async def serve():
        stream = await Stream.over(inner, ClientFailed, quotas=pipeline.quotas)
        handle = partial(pipeline.handle, Origin("http", "a.test", 80))
        server = Http2Server(stream, "http", handle, pytest.fail) if http2 else Http1Server(stream, handle, pytest.fail)
        await server.serve()

    with client:
        if http2:
            Http2Client(client, "a.test", "http").start(method, "/")
        else:
            client.send(f"{method} / HTTP/1.1\r\nHost: a.test\r\n\r\n".encode())
        pipeline.quotas.cpu.charge(time.perf_counter() - 0.05)
        serving = asyncio.create_task(pipeline.quotas.cpu.run(serve()))
        await turns(2)
        policy.revise(policy.compiled, is_cut=is_cut)
        serving.cancel()
        await asyncio.wait([serving])
    [verdict] = [record for record in files.read()[0] if "rule" in record]
    assert (verdict.get("severity"), control.servers) == (severity or ("low" if is_cut else None), [])


async def test_a_busy_sandbox_cannot_put_off_the_end_of_its_tunnel(tmp_path, monkeypatch):
    monkeypatch.setattr("gatekeeper.pipeline.active._CLOCK_SECONDS", 0.01)
    async with connected(tmp_path, f"{PLAIN}, when: 'now < timestamp(\"2999-01-01T00:00:00Z\")'", "tunnel") as scene:
        scene.client.send(b"before")
        assert await receive(await server(scene, 0)) == b"before"
        scene.pipeline.quotas.cpu.charge(time.perf_counter() - 1e6)
        monkeypatch.setattr(time, "time", lambda: 4e10)
        await asyncio.wait([scene.serving])
        assert (scene.serving.cancelled(), scene.pipeline.quotas.cpu.is_spent) == (True, True)


READS_BODY = f"{PLAIN}, methods: POST, when: 'request.json.to == \"a\"'"
FORBIDS_BODY = "name: no, hosts: a.test, methods: POST, action: deny, when: 'request.json.to == \"a\" && %s'"


def json_post(size):
    body = b'{"to": "a", "text": "%b"}' % (b"x" * size)
    head = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Type: application/json\r\n"
    return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


@pytest.fixture
def slow_review(monkeypatch):
    """Makes judging a crossing again take steps until `may_end` is set. `steps` counts them."""
    monkeypatch.setattr("gatekeeper.core.limits.CPU_STEP_SECONDS", 0)
    state, judge = SimpleNamespace(may_end=False, steps=0), active.objection

    def slowly(*arguments):
        objected = judge(*arguments)
        while not state.may_end and PACER.get() is not None:
            state.steps += 1
            pause()
        return objected

    monkeypatch.setattr(active, "objection", slowly)
    return state


async def until(holds):
    while not holds():
        await turns(1)


@pytest.mark.parametrize("count", range(12))
@pytest.mark.parametrize("change", ["reload", "mark", "second reload"])
@pytest.mark.parametrize("is_forbidden", [True, False])
async def test_a_kept_body_is_held_while_it_is_judged_again_in_steps(
    tmp_path, slow_review, count, change, is_forbidden
):
    def reload(condition):
        policy.revise(policy_of(READS_BODY, FORBIDS_BODY % condition).compiled, is_cut=False)
        pipeline.active.review()

    def sent():
        return b"".join(map(arrived, scene.servers))

    async with connected(tmp_path, READS_BODY) as scene:
        pipeline, policy, request = scene.pipeline, scene.pipeline.policy, json_post(5000)
        reload('"read" in sandbox.marks')
        scene.client.send(request)
        await until(lambda: pipeline.active._judged)
        await turns(count)
        if change == "mark":
            policy.mark(added := ["read" if is_forbidden else "other"])
            await pipeline.marked(added)
        else:
            reload("true" if is_forbidden and change == "reload" else "false")
        current_batcher().send_all()
        before = sent()
        await until(lambda: slow_review.steps > 5)
        if change == "second reload":
            reload("true" if is_forbidden else "false")
        await asyncio.create_task(CpuBudget().run(turns(50)))  # another sandbox's work
        assert sent() == b""

        slow_review.may_end = True
        await until(lambda: not (pipeline.active.to_review or pipeline.quotas.cpu.is_spent))
        if is_forbidden:
            await asyncio.wait([scene.serving])
            assert sent() == b""
        else:
            origin = await server(scene, 0)
            while before != request:
                before += await receive(origin)
            origin.send(OK)
            assert await receive(scene.client) == OK
    assert decisions(scene.files).count("deny") == is_forbidden


def form(method):
    body = b"_method=" + method
    head = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Type: application/x-www-form-urlencoded\r\n"
    return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


@pytest.fixture
def at_the_form(monkeypatch):
    """Calls what is added to it after the first step of a form's check. Each pause ends a step."""
    monkeypatch.setattr("gatekeeper.core.limits.CPU_STEP_SECONDS", 0)
    check, calls = form_overrides.check_kept, []

    def interrupted(*arguments):
        while calls:
            asyncio.get_running_loop().call_soon(calls.pop())
        pause()
        check(*arguments)

    monkeypatch.setattr(form_overrides, "check_kept", interrupted)
    return calls


@pytest.mark.parametrize(("method", "is_sent"), [(b"DELETE", False), (b"PUT", True)])
@pytest.mark.parametrize("moment", ["check", "dial", "dial, with no rule on methods"])
async def test_a_form_leaves_only_by_the_rules_that_a_reload_brings(tmp_path, at_the_form, moment, method, is_sent):
    def reload():
        scene.pipeline.policy.revise(policy_of(*FORBIDDING).compiled, is_cut=False)
        scene.pipeline.active.review()

    async def dial(*arguments, **options):
        reload()
        return await real_dial(*arguments, **options)

    async with connected(tmp_path, PLAIN if "no rule" in moment else f"{PLAIN}, methods: [POST, PUT, DELETE]") as scene:
        real_dial = scene.pipeline.dialer.dial
        if moment == "check":
            at_the_form.append(reload)
        else:
            scene.pipeline.dialer.dial = dial
        scene.client.send(form(method))
        await turns(300)
        assert b"".join(map(arrived, scene.servers)) == form(method) * is_sent
        assert arrived(scene.client).startswith(b"HTTP/1.1 403") != is_sent
    assert ("deny" in decisions(scene.files)) != is_sent


@pytest.mark.parametrize(("method", "severity"), [(b"DELETE", "critical"), (b"PUT", None)])
async def test_a_form_that_is_given_up_during_its_check_keeps_its_severity(tmp_path, at_the_form, method, severity):
    async with connected(tmp_path, PLAIN) as scene:
        scene.pipeline.policy.revise(policy_of(*FORBIDDING).compiled, is_cut=False)
        at_the_form.append(scene.serving.cancel)
        scene.client.send(form(method))
        await asyncio.wait([scene.serving])
    [verdict] = [record for record in scene.files.read()[0] if "rule" in record]
    assert (verdict.get("severity"), scene.servers) == (severity, [])
