"""Which refresh token is sent after each kind of answer, over the supervisor's real files."""

import pytest

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import limits
from gatekeeper.credentials.sources.services import Reply, ServiceFailed
from gatekeeper.credentials.sources.token_files import TokenFile, TokenFiles
from gatekeeper.credentials.types import refresh_tokens
from gatekeeper.daemon.supervisor.token_files import TokenFileStore
from gatekeeper.ipc.messages.supervisor import OpenTokenFile

KEPT = Reply(200, {"access_token": "access"})
ROTATED = Reply(200, {"access_token": "access", "refresh_token": "second"})
SPENT = Reply(400, {"error": "invalid_grant"})


class Brokers:
    """Each refresh is another broker's, which knows only what the file holds."""

    def __init__(self, folder):
        self.sent, self.state = [], StateDir(folder)
        self.state.refresh_tokens.parent.mkdir()
        self._store = TokenFileStore(self.state, 2)

    async def call(self, message, reply):
        return await self._store.open(message) if isinstance(message, OpenTokenFile) else None

    async def refresh(self, reply, meanwhile=lambda: None):
        async def send(token, before_sending):
            await before_sending()
            self.sent.append(token.decode())
            meanwhile()
            if reply is None:
                raise ServiceFailed("no answer")
            return reply

        try:
            lease = await refresh_tokens.RefreshToken(b"first").access_token(TokenFiles(self, ()), send, "", b"access")
        except ServiceFailed as error:
            return str(error)
        return lease.value.decode()


@pytest.fixture
def brokers(tmp_path):
    return Brokers(tmp_path)


@pytest.mark.parametrize("lost", [None, Reply(504, None), Reply(502, {"error": "gateway"}), Reply(200, None)])
async def test_a_token_is_sent_until_a_successor_arrives(brokers, lost):
    assert "Supply" not in await brokers.refresh(lost) + await brokers.refresh(lost)
    assert [await brokers.refresh(reply) for reply in (KEPT, ROTATED, KEPT)] == ["access"] * 3
    assert "expired or been revoked" in await brokers.refresh(SPENT)
    assert brokers.sent == ["first"] * 4 + ["second"] * 2


@pytest.mark.parametrize("refusal", [SPENT, Reply(200, {"error": "bad_refresh_token"}), Reply(401, {"error": {}})])
async def test_a_refusal_after_a_lost_answer_names_that_cause(brokers, refusal):
    assert "was lost" not in await brokers.refresh(refusal)
    await brokers.refresh(None)
    assert "invalid_client" in await brokers.refresh(Reply(401, {"error": "invalid_client"}))
    for _ in range(2):
        assert "was lost, and may have had its successor. Supply a new" in await brokers.refresh(refusal)


async def test_a_successor_is_kept_though_the_rest_of_its_answer_is_of_no_use(brokers):
    assert "access_token" in await brokers.refresh(Reply(200, {"refresh_token": "second"}))
    assert (await brokers.refresh(KEPT), brokers.sent) == ("access", ["first", "second"])


async def test_a_write_that_was_cut_short_leaves_the_token_before_it(brokers):
    await brokers.refresh(ROTATED)
    [file] = brokers.state.refresh_tokens.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:40] + bytes(40) + whole[80:])
    assert ("was lost" in await brokers.refresh(SPENT), brokers.sent) == (True, ["first", "first"])


async def test_no_broker_sends_a_token_whose_successor_waits_for_the_disk(brokers, monkeypatch):
    write, writers, failing = TokenFile.write, [], []

    def write_or_fail(file, content):
        if file in failing:
            raise OSError("no room")
        write(file, content)
        writers.append(file)

    monkeypatch.setattr(TokenFile, "write", write_or_fail)
    monkeypatch.setattr(refresh_tokens, "_RETRY_SECONDS", 0.01)
    assert await brokers.refresh(ROTATED, lambda: failing.extend(writers)) == "access"
    with monkeypatch.context() as patch:
        patch.setattr(limits, "SERVICE_SECONDS", 0.05)
        assert "cannot yet store its successor" in await brokers.refresh(KEPT)
    failing.clear()
    assert (await brokers.refresh(KEPT), brokers.sent) == ("access", ["first", "second"])
