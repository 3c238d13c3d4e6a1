"""A real hub, and simulated hosts that send what no daemon would."""

import asyncio
import contextlib
import gzip

import aiohttp
import msgspec
import pytest

from gatekeeper.core import limits
from gatekeeper.ipc.messages.chat import Click, DeliverAlert, Delivery, FindApprovals, FoundApprovals
from gatekeeper.ipc.wire import CallFailed, Done, Message
from gatekeeper.notify.hub import protocol
from gatekeeper.policy.alert import Alert
from gatekeeper.policy.approval import Decision
from tests.lab.chat import WEBHOOK
from tests.lab.hub import PORT
from tests.lab.simulated_host import SimulatedHost
from tests.notify.hub.setting import BY_CALLBACK, hub_file


@pytest.fixture
def hub(fleet):
    return fleet.hub(hub_file(WEBHOOK, BY_CALLBACK, more="revoked: [Gone]"))


@pytest.fixture
async def connect(fleet, hub):
    hosts = []

    async def host(node: str, token=None, **options) -> SimulatedHost:
        made = SimulatedHost(session, f"https://{hub.address}:{PORT}", token or fleet.issue(node))
        hosts.append(await made.connect(**options))
        return made

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=fleet.client_context())) as session:
        yield host
        for each in hosts:
            each.link.close()
            await each.running


async def test_a_host_that_is_refused_is_told_why(fleet, connect):
    async def refusal(*arguments, **options):
        with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
            await connect(*arguments, **options)
        return f"{raised.value.status} {raised.value.headers[protocol.PROBLEM_HEADER]}"

    token = fleet.issue("one")
    assert "401 the token was not signed" in await refusal("", token.replace(":one:", ":two:"))
    assert "401 the token is incomplete" in await refusal("", token[:-1])
    assert "401 the token is not one of this hub's" in await refusal("", "x")
    assert await refusal("gone") == "401 host gone is revoked"
    newer, older = await refusal("one", versions=(2, 3)), await refusal("one", versions=(0,))
    assert newer.startswith("426 the host (gatekeeper 9.9) speaks protocol 3") and newer.endswith("upgrade the hub")
    assert older.endswith("upgrade the host")

    class FromTheNextRelease(Message, frozen=True):
        pass

    host = await connect("one", versions=(2, 1))
    assert host.socket.protocol == "gatekeeper-hub.1"
    host.link.release = "0.0.1"
    with pytest.raises(CallFailed, match=r"the hub runs gatekeeper 0\.0\.1, not .*; upgrade the older"):
        await host.link.call(FromTheNextRelease(), Done)
    assert (await host.hand_over("webhook", host.ask())).problem is None
    assert b"env:" not in (greeting := msgspec.json.encode(host.welcome)) and b"https" not in greeting


async def test_a_host_cannot_speak_for_another_or_see_or_edit_its_messages(hub, connect, chat):
    one, two, slack, webhook = await connect("one"), await connect("two"), chat.slack, chat.webhook
    real = one.ask("/real")
    handle = (await one.hand_over("slack", real)).handle
    forged = two.ask("/forged", subject={"node": "one"}, id=real.id)
    for stolen in (handle, "C-ops 0.000100"):
        await two.hand_over("slack", forged, stolen)
    shown = [
        ("/real" in message.text, " on one" in message.text, " on two" in message.text) for message in slack.messages
    ]
    assert shown == [(True, True, False), (False, False, True), (False, False, True)]
    assert (await one.hand_over("slack", real, handle)).handle == handle and len(slack.messages) == 3

    click = slack.interaction(slack.messages[0], "approve", "ULEAD")
    assert await asyncio.to_thread(slack.call_back, click, by=hub.visitor()) == 200
    while not one.decided:
        await asyncio.sleep(0.02)
    assert (one.heard[-1].person, one.heard[-1].unseen, two.heard) == ("lead", None, [])

    for host, approval in ((one, real), (two, forged)):
        await host.hand_over("webhook", approval, notice="msg_same")
    alert = Alert("1", "2026-01-01T00:00:00Z", "one", "s", "root", "root", {}, "high", "http", "denied")
    while (delivery := await two.link.call(DeliverAlert("webhook", "msg_alert", alert), Delivery)).is_untried:
        await asyncio.sleep(delivery.retry_after)
    named = [(event["data"]["id"], event["data"]["node"]) for event in webhook.events]
    assert named == [(f"{real.id}@one", "one"), (f"{real.id}@two", "two"), ("1", "two")]
    assert len({seen.headers["webhook-id"] for _, seen in webhook.calls}) == 3

    for fields in ({"id": f"{real.id}@one"}, {"sandbox": "a on one"}, {"credential": "x\nSandbox: a on one"}):
        with pytest.raises(CallFailed, match="malformed approval"):
            await two.hand_over("webhook", two.ask(**fields))
    assert "cannot make a message" in (await two.hand_over("webhook", two.ask(expires=2**62))).problem
    assert "no such message" in (await two.hand_over("webhook", forged, state="decision")).problem
    for message, reply in ((FindApprovals("lead"), FoundApprovals), (Click(Decision(real.id, True), "lead"), Done)):
        with pytest.raises(CallFailed, match="a bad message"):
            await two.link.call(message, reply)
    assert len(webhook.events) == 3


async def test_a_click_finds_the_daemon_that_asked_or_says_why_not(hub, connect, chat):
    async def decide(reference, decision="approve"):
        reply = await asyncio.to_thread(chat.webhook.decide, reference, decision, "ULEAD", by=hub.visitor())
        return reply.status, reply.json.get("error", "")

    serving, private = await connect("one"), await connect("one", daemon="run-1")
    for host in (private, serving):
        approval = host.ask()
        assert await decide(f"{approval.id}@one") == (200, "")
        assert list(host.decided) == [approval.id]
    assert await decide(approval.id) == (409, "the id names no host; the hub's messages give it as ID@HOST")
    assert "host two is not connected" in (await decide(f"{approval.id}@two", "deny"))[1]


async def test_what_a_host_can_make_the_hub_hold_is_bounded(connect, chat):
    calm = await connect("calm")
    too_large = ["call", 1, {}, [limits.HUB_CALL_BYTES + 1]]
    for frame in (msgspec.msgpack.encode(too_large), b"\xc1", bytes(limits.MIB)):
        host = await connect("bad")
        with contextlib.suppress(OSError):
            await host.socket.send_bytes(frame)
        await asyncio.wait_for(host.running, 60)

    links = [await connect("many") for _ in range(limits.HUB_HOST_LINKS + 1)]
    await asyncio.wait_for(links[0].running, 60)
    assert not any(host.running.done() for host in links[1:])

    bomb = links[1].ask(body=gzip.compress(bytes(50 * limits.MIB)), subject={"headers": [("content-encoding", "gzip")]})
    assert (await links[1].hand_over("webhook", bomb)).problem is None
    assert (await calm.hand_over("webhook", calm.ask())).problem is None
    assert [event["data"]["whole"] for event in chat.webhook.events] == [False, True]


async def test_a_flooding_host_does_not_get_ahead_of_another_or_of_slacks_pace(connect, chat):
    loud, quiet = await connect("loud"), await connect("quiet")
    flood = [asyncio.create_task(loud.hand_over("slack", loud.ask())) for _ in range(8)]
    await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
    before = len(chat.slack.messages)
    await quiet.hand_over("slack", quiet.ask())
    for task in flood:
        task.cancel()
    assert [" on quiet" in message.text for message in chat.slack.messages].index(True) <= before + 3


async def test_costly_messages_have_to_wait_and_cheap_ones_do_not(connect):
    loud, quiet = await connect("loud"), await connect("quiet")
    numbers, headers = str(list(range(15_000))).encode(), [("content-type", "application/json")]
    costly = loud.ask(body=numbers, subject={"headers": headers})
    for _ in range(200):
        if (await loud.offer("webhook", costly)).is_untried:
            break
    else:
        pytest.fail("it was never made to wait")
    assert (await quiet.offer("webhook", quiet.ask())).problem is None
