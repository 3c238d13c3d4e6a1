"""However many connections a sandbox keeps busy, each turn of the loop gives it only so much time."""

import asyncio
import gzip
import ssl
import time
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import uvloop

from gatekeeper.audit.recorder import Recorder
from gatekeeper.core import limits
from gatekeeper.core.errors import ClientFailed, UpstreamFailed
from gatekeeper.credentials.scrubbing.scrubber import Scrubber
from gatekeeper.http.exchange import Origin, Response, whole_body
from gatekeeper.http.http1 import server as http1_server
from gatekeeper.http.http1.bodies import ChunkedBody
from gatekeeper.http.http1.client import Http1Call
from gatekeeper.http.http2.connection import Connection
from gatekeeper.net import fairness
from gatekeeper.net.fairness import CpuBudget, spawn
from gatekeeper.net.quotas import Quotas
from gatekeeper.net.reader import ReadState
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.filters.scrubbing import scrub_response
from gatekeeper.pipeline.run import Pipeline
from gatekeeper.pipeline.upload import Upload
from gatekeeper.pki.certificates import Authority, new_authority
from gatekeeper.policy.inspectors import git
from tests.audit.test_writer import Chain
from tests.net.sockets import pair, turns
from tests.policy.judging import policy_of

CONNECTIONS = 8
TEXT = bytes(range(256)) * 20


@pytest.fixture(autouse=True)
def every_step_spends_the_budget(monkeypatch):
    monkeypatch.setattr(limits, "CPU_SLICE_SECONDS", 0)


@pytest.fixture(scope="module")
def contexts(tmp_path_factory):
    authority, leaf = Authority(new_authority("test")), tmp_path_factory.mktemp("leaf") / "leaf.pem"
    leaf.write_bytes(authority.issue(["a.test"], time.time()))
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(leaf)
    return ssl.create_default_context(cadata=authority.pem.decode()), server


async def connected(quotas, contexts=None, fault=UpstreamFailed):
    """The sandbox's stream, and its peer's."""
    ends = pair()
    near, far = (
        await Stream.over(ends[0], fault, quotas=quotas),
        await Stream.over(ends[1], ClientFailed),
    )
    if contexts:
        await asyncio.gather(near.start_tls(contexts[0], "a.test"), far.start_tls(contexts[1]))
        while quotas.cpu.is_spent:
            await turns(1)
    return near, far


def start(cpu, work):
    return asyncio.create_task(cpu.run(work))


def spend(cpu, seconds):
    cpu.charge(time.perf_counter() - seconds)


async def most_finished_in_a_turn(tasks):
    finished = [0]
    while finished[-1] < len(tasks):
        await turns(1)
        finished.append(sum(task.done() for task in tasks))
    for task in tasks:
        task.result()
    return max(after - before for before, after in pairwise(finished))


async def read_records(stream, _):
    await stream.reader.wait()
    assert stream.reader.take() == TEXT


async def read_chunks(stream, _):
    body, data = ChunkedBody(stream.reader), b""
    while not body.done:
        await body.wait()
        data += body.take()
    assert data == TEXT


async def read_frames(stream, quotas):
    await Connection(stream, client_side=True).run(20)
    assert stream.reader.state is ReadState.OPEN


CHUNKS = b"".join(b"1\r\n%c\r\n" % byte for byte in TEXT) + b"0\r\n\r\n"
FRAMES = b"\0\0\0\4\0\0\0\0\0" + b"\0\0\0\xfa\0\0\0\0\0" * 500 + b"\0\0\x08\7\0\0\0\0\0" + bytes(8)  # ends with GOAWAY


@pytest.mark.parametrize(
    ("read", "sent"),
    [(read_records, TEXT), (read_chunks, CHUNKS), (read_frames, FRAMES)],
    ids=["TLS", "chunks", "HTTP/2"],
)
@pytest.mark.parametrize(("sandboxes", "most_in_a_turn"), [(1, (1, 2)), (CONNECTIONS, range(4, CONNECTIONS + 1))])
def test_one_sandboxs_connections_take_turns_and_those_of_many_do_not(
    contexts, read, sent, sandboxes, most_in_a_turn, monkeypatch
):
    """Two may finish together, since the first records are decrypted before anyone has to wait."""
    monkeypatch.setattr("gatekeeper.net.batching.BUSY_WAKES", 0)

    async def play():
        quotass = [Quotas() for _ in range(sandboxes)] * (CONNECTIONS // sandboxes)
        ends = [await connected(each, contexts if read is read_records else None) for each in quotass]
        readers = [start(each.cpu, read(near, each)) for (near, _), each in zip(ends, quotass, strict=True)]
        await turns(5)
        for _, far in ends:
            far.writer.write(sent)
            far.writer.send()
        most = await most_finished_in_a_turn(readers)
        for near, far in ends:
            near.abort(), far.abort()
        return most

    assert uvloop.run(asyncio.wait_for(play(), 60)) in most_in_a_turn


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize(("sandboxes", "most_in_a_turn"), [(1, 1), (CONNECTIONS, CONNECTIONS)])
def test_one_sandboxs_responses_are_scrubbed_in_turns(is_compressed, sandboxes, most_in_a_turn):
    async def read(body):
        data = body.take()
        while not body.done:
            await body.wait()
            data += body.take()
        assert data == b"a ****** " + TEXT

    async def play():
        head = Response.of(200, b"OK", [(b"content-encoding", b"gzip")] if is_compressed else [])
        sent = (gzip.compress if is_compressed else bytes)(b"a secret " + TEXT)
        budgets = [CpuBudget() for _ in range(sandboxes)] * (CONNECTIONS // sandboxes)
        bodies = [scrub_response(Scrubber([b"secret"], lambda: None), head, whole_body(sent))[1] for _ in budgets]
        return await most_finished_in_a_turn(list(map(start, budgets, map(read, bodies))))

    assert uvloop.run(asyncio.wait_for(play(), 60)) == most_in_a_turn


def test_every_step_of_a_task_is_charged_once_and_its_waits_are_not(monkeypatch):
    clock, cpu, is_spent = SimpleNamespace(now=0), CpuBudget(), []
    monkeypatch.setattr(
        fairness, "time", SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.now)
    )
    monkeypatch.setattr(limits, "CPU_SLICE_SECONDS", 4.5)

    def take(seconds):
        clock.now += seconds

    async def work():
        take(2)
        take(2)
        assert not cpu.is_spent
        with pytest.raises(asyncio.CancelledError):
            await asyncio.Event().wait()
        assert not cpu.is_spent
        take(2)
        asyncio.get_running_loop().call_soon(lambda: is_spent.append(cpu.is_spent))
        raise KeyError

    async def play():
        task = start(cpu, work())
        await turns(2)
        take(1)
        task.cancel()
        with pytest.raises(KeyError):
            await task
        return is_spent

    assert uvloop.run(play()) == [True]


@pytest.mark.parametrize(("cpu_seconds", "is_spent"), [(1, True), (0.001, False)])
async def test_time_in_which_the_kernel_ran_something_else_is_not_charged(monkeypatch, cpu_seconds, is_spent):
    clock, cpu = SimpleNamespace(now=1, used=0), CpuBudget()
    monkeypatch.setattr(
        fairness, "time", SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.used)
    )
    monkeypatch.setattr(limits, "CPU_SLICE_SECONDS", 0.005)

    async def work():
        clock.now, clock.used = 2, cpu_seconds

    await start(cpu, work())
    assert cpu.is_spent == is_spent


@pytest.mark.parametrize("has_neighbour", [True, False])
async def test_short_steps_add_up_while_another_sandbox_has_a_task(monkeypatch, has_neighbour):
    clock, cpu = SimpleNamespace(now=0), CpuBudget()
    monkeypatch.setattr(
        fairness, "time", SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.now)
    )
    monkeypatch.setattr(limits, "CPU_SLICE_SECONDS", 0.005)

    async def work():
        clock.now += 0.0001

    done = asyncio.Event()
    neighbour = start(CpuBudget(), done.wait())
    if not has_neighbour:
        done.set()
        await neighbour
    assert (await most_finished_in_a_turn([start(cpu, work()) for _ in range(500)]) <= 64) == has_neighbour
    done.set()
    await neighbour


async def test_gaps_between_the_steps_of_one_turn_repay_nothing(monkeypatch):
    clock, cpu, done = SimpleNamespace(now=0), CpuBudget(), asyncio.Event()
    monkeypatch.setattr(fairness, "time", SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: 0))
    monkeypatch.setattr(limits, "CPU_SLICE_SECONDS", 0.005)
    tasks, is_spent = [start(each, done.wait()) for each in (cpu, CpuBudget())], []
    for turns_between in (1, 0):
        for _ in range(10):
            clock.now += 0.003
            cpu.charge(clock.now - 0.001)
            for _ in range(turns_between):
                await turns(1)
        is_spent.append(cpu.is_spent)
    done.set()
    await asyncio.gather(*tasks)
    assert is_spent == [False, True]


async def test_waiting_tasks_are_not_all_woken_for_each_slice(monkeypatch):
    async def work():
        spend(cpu, 0.001)

    cpu, queued = CpuBudget(), []
    enqueue = cpu.enqueue
    monkeypatch.setattr(cpu, "enqueue", lambda waiter: queued.append(waiter) or enqueue(waiter))
    monkeypatch.setattr(fairness, "_WOKEN_AT_ONCE", 2)
    await asyncio.gather(*(start(cpu, work()) for _ in range(200)))
    assert len(queued) < 200 * 5  # all at once, it would be 200 * 100


def test_a_busy_connection_goes_to_the_back_of_its_sandboxs_queue():
    async def play():
        cpu, order = CpuBudget(), []

        async def work(name):
            for _ in range(3):
                order.append(name)
                spend(cpu, 0.002)
                await turns(1)

        spend(cpu, 0.002)
        await asyncio.gather(*(start(cpu, work(name)) for name in "abc"))
        return "".join(order)

    assert uvloop.run(play()) == "abcabcabc"


@pytest.mark.parametrize(("seconds_a_turn", "waited"), [(0, 126), (1 / 64, 4)], ids=["idle", "busy"])
def test_the_others_get_as_much_time_as_was_taken(monkeypatch, seconds_a_turn, waited):
    clock = SimpleNamespace(now=0.0625)
    monkeypatch.setattr(
        fairness, "time", SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.now)
    )

    async def play():
        cpu, count = CpuBudget(), 0
        cpu.charge(0)
        waiting = start(cpu, turns(0))
        while not waiting.done():
            await turns(1)
            clock.now += seconds_a_turn
            count += 1
        return count

    assert waited <= uvloop.run(play()) <= waited + 3


@pytest.mark.parametrize("notify", [True, False])
def test_records_that_were_put_off_come_before_the_end(contexts, notify):
    async def play():
        near, far = await connected(quotas := Quotas(), contexts)
        spend(quotas.cpu, 0.002)
        for _ in range(3):
            far.writer.write(TEXT)
            far.writer.send()
            await turns(3)
        far.close(notify=notify)
        await turns(3)
        assert not near.reader.buffered
        assert not near.idle
        data = b""
        while await near.reader.wait():
            data += near.reader.take()
        near.abort()
        return data, near.reader.state is ReadState.TRUNCATED

    assert uvloop.run(play()) == (TEXT * 3, not notify)


@pytest.mark.parametrize("size", [len(TEXT), limits.STREAM_BUFFER_BYTES])
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_connection_that_was_held_back_is_watched_again_once_it_is_idle(contexts, size, is_closed):
    async def play():
        near, far = await connected(quotas := Quotas(), contexts)
        if size == len(TEXT):
            spend(quotas.cpu, 0.002)
        else:
            limits.CPU_SLICE_SECONDS = float("inf")
        far.writer.write(bytes(size))
        far.writer.send()
        await turns(20)
        await near.reader.wait()
        assert len(near.reader.take()) == size
        Http1Call(near, None, lambda: None).release(complete=True)
        if is_closed:
            far.close()
        await turns(5)
        is_idle = near.idle
        near.abort(), far.abort()
        return is_idle

    assert uvloop.run(play()) != is_closed


@pytest.mark.parametrize("has_tls", [True, False])
@pytest.mark.parametrize("is_awaited", [True, False])
def test_input_that_waits_only_for_time_is_not_held_against_the_sandbox(contexts, has_tls, is_awaited):
    async def read(stream):
        size = 0
        while is_awaited and size < 3 * len(piece) and await stream.reader.wait():
            size += len(stream.reader.take())

    async def play():
        quotas = Quotas(lambda: 4 * len(piece), overflows.append)
        ends = [await connected(quotas, contexts if has_tls else None) for _ in range(CONNECTIONS)]
        reading = asyncio.gather(*(start(quotas.cpu, read(near)) for near, _ in ends))
        await turns(50)
        spend(quotas.cpu, 0.05)
        for _ in range(3):
            await turns(3)
            for _, far in ends:
                if not far.closed:
                    far.writer.write(piece)
                    far.writer.send()
        await reading
        for near, far in ends:
            near.abort(), far.abort()

    piece, overflows = TEXT * 10, []
    uvloop.run(play())
    assert bool(overflows) != is_awaited


def test_a_peer_is_seen_to_leave_behind_input_that_was_put_off(contexts):
    async def play():
        near, far = await connected(quotas := Quotas(), contexts)
        spend(quotas.cpu, 0.002)
        far.writer.write(TEXT)
        far.writer.send()
        await turns(3)
        assert (near.reader.has_unread, near.reader.buffered, near.reader.has_finished) == (True, 0, False)
        far.close()
        await turns(3)
        assert (near.reader.state is not ReadState.OPEN, near.reader.has_finished) == (False, True)
        near.abort()

    uvloop.run(play())


def test_a_last_response_is_not_reset_by_input_that_was_put_off(contexts):
    async def play():
        async def handle(exchange):
            spend(near.quotas.cpu, 0.002)
            for _ in range(2):  # the second stays in the kernel
                far.writer.write(TEXT)
                far.writer.send()
                await turns(3)
            exchange.respond(Response(204, b"No Content"), whole_body(b"")).end([])

        near, far = await connected(Quotas(), contexts, ClientFailed)
        serving = asyncio.create_task(http1_server.Http1Server(near, handle, pytest.fail).serve())
        far.writer.write(b"GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n")
        far.writer.send()
        while await far.reader.wait():
            far.reader.take()
        await turns(20)
        assert not near.closed
        far.close()
        await serving

    uvloop.run(asyncio.wait_for(play(), 60))


async def posting(folder, rule, target, media_type, body, length):
    """A pipeline that has been sent a request, though it has not run yet."""
    files, policy, control = Chain(folder), policy_of(rule), SimpleNamespace()
    recorder = Recorder(files.record_writer, policy.sandbox)
    pipeline = Pipeline(policy, recorder, control, None)
    near, far = await connected(pipeline.quotas, fault=ClientFailed)
    head = f"POST {target} HTTP/1.1\r\nHost: a.test\r\nContent-Type: {media_type}\r\nContent-Length: {length}\r\n\r\n"
    near.reader.put_back(head.encode() + body)
    handle = partial(pipeline.handle, Origin("http", "a.test", 80))
    return start(pipeline.quotas.cpu, http1_server.Http1Server(near, handle, pytest.fail).serve()), near, far, files


def test_a_request_is_recorded_though_its_client_goes_while_it_waits_for_time(tmp_path, monkeypatch):
    async def play():
        async def supply_slowly(*arguments):
            await supply(*arguments)
            spend(near.quotas.cpu, 0.05)
            near.abort()
            await turns(1)

        monkeypatch.setattr(Upload, "supply", supply_slowly)
        rule = "name: a, hosts: a.test, when: request.json.ok"
        serving, near, far, files = await posting(tmp_path, rule, "/", "application/json", b'{"ok":false}', 12)
        await asyncio.wait([serving])
        far.abort()
        return [(record["decision"], record["reason"], record["severity"]) for record in files.read()[0]]

    supply = Upload.supply
    assert uvloop.run(asyncio.wait_for(play(), 60)) == [("deny", "no rule for a.test:80 matches", "high")]


def test_reading_an_unfinished_push_is_counted(tmp_path, monkeypatch):
    def read_slowly(*arguments):
        reads.append(True)
        clock.now += 1
        return read(*arguments)

    async def play():
        rule = "name: a, hosts: a.test, git: {repos: x, push: main}"
        serving, near, far, _ = await posting(tmp_path, rule, "/x.git/git-receive-pack", git.PUSH_REQUEST, b"00", 99)
        while not reads:
            await turns(1)
        is_spent = near.quotas.cpu.is_spent
        far.abort(), near.abort()
        await asyncio.wait([serving])
        return is_spent

    read, reads, clock = git.PushReader.read, [], SimpleNamespace(now=0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(time, "thread_time", lambda: clock.now)
    monkeypatch.setattr(git.PushReader, "read", read_slowly)
    assert uvloop.run(asyncio.wait_for(play(), 60))


@pytest.mark.parametrize(("pause", "is_spent"), [(0.001, True), (0.003, False)])
async def test_work_with_as_much_time_between_it_is_never_held_up(monkeypatch, pause, is_spent):
    clock, cpu = SimpleNamespace(now=0), CpuBudget()
    monkeypatch.setattr(
        fairness, "time", SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.now)
    )
    monkeypatch.setattr(limits, "CPU_SLICE_SECONDS", 0.01)
    for _ in range(100):
        clock.now += pause + 0.002
        cpu.charge(clock.now - 0.002)
    assert cpu.is_spent == is_spent


@pytest.mark.parametrize(("wrap", "steps"), [(CpuBudget.run, ["judged", "cancelled"]), (None, [])])
async def test_a_task_for_some_input_begins_though_it_is_cancelled_in_the_queue(wrap, steps):
    async def work():
        done.append("judged")
        try:
            await asyncio.Event().wait()
        finally:
            done.append("cancelled")

    async def parent():
        return spawn(work())

    cpu, done = CpuBudget(), []
    task = start(cpu, work()) if wrap else await start(cpu, parent())
    spend(cpu, 0.05)
    await turns(2)
    task.cancel()
    await asyncio.wait([task])
    assert (done, task.cancelled()) == (steps, True)


async def test_a_cancellation_does_not_wait_for_the_budget():
    """A tunnel's bytes move outside its task, so a cut must not queue behind the sandbox's other work."""
    cpu = CpuBudget()
    task = start(cpu, asyncio.Event().wait())
    await turns(5)
    spend(cpu, 1)
    task.cancel()
    await turns(2)
    assert (task.cancelled(), cpu.is_spent) == (True, True)


@pytest.mark.parametrize("arrives", [True, False])
async def test_input_that_has_arrived_does_not_time_out_while_its_task_is_held_back(arrives):
    async def read():
        async with fairness.input_timeout(0.01):
            await arrival.wait()

    cpu, arrival = CpuBudget(), asyncio.Event()
    task = start(cpu, read())
    await turns(1)
    spend(cpu, 1e6)
    if arrives:
        arrival.set()
    await asyncio.wait([task], timeout=0.05 if arrives else None)
    assert (task.done() and type(task.exception())) == (False if arrives else TimeoutError)
    task.cancel()
    await asyncio.wait([task])
