import pytest

from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.http.http2.client import SharedConnections
from gatekeeper.http.keep_alive import IdleStreams, carries_login
from gatekeeper.net.stream import Stream
from tests.net.sockets import pair, turns


@pytest.mark.parametrize(
    ("name", "value", "binds"),
    [
        (b"Authorization", b"NTLM TlRMTVNTUAAB", True),
        (b"authorization", b"negotiate\tYII=", True),
        (b"AUTHORIZATION", b"CredSSP FgMB", True),
        (b"Authorization", b"Basic eA==, NTLM TlRM", True),
        (b"Authorization", b"Basics eA==", True),
        (b"X-Forwarded-Authorization", b"Kerberos YII=", True),
        (b"Authorization", b"Basic eA==", False),
        (b"Authorization", b"bearer ntlm", False),
        (b"Authorization", b"AWS4-HMAC-SHA256 Credential=a, Signature=b", False),
        (b"Authorization", b"a-key-with-no-scheme", False),
        (b"User-Agent", b"curl/7.88.1 (with ntlm support)", False),
    ],
)
def test_which_headers_begin_a_login_that_binds_to_the_connection(name, value, binds):
    assert carries_login([(b"Accept", b"*/*"), (name, value)]) == binds


@pytest.fixture
async def streams(monkeypatch):
    """One more than a pool keeps."""
    monkeypatch.setattr(limits, "IDLE_UPSTREAMS", 3)
    ends = [pair() for _ in range(4)]
    found = [await Stream.over(near, UpstreamFailed) for near, _ in ends]
    yield found
    for stream, (_, far) in zip(found, ends, strict=True):
        stream.abort(), far.close()
    await turns(3)


async def test_a_full_pool_drops_its_oldest_connection(streams):
    """A reload changes every key, as another host does."""
    pool = IdleStreams()
    for key, stream in zip(["old", "old", "old", "new"], streams, strict=True):
        pool.put(key, stream, None)
    assert [stream.closed for stream in streams] == [True, False, False, False]
    taken = [pool.take(key, 3600) for key in ("new", "old", "old", "old")]
    assert taken == [(streams[3], None), (streams[2], None), (streams[1], None), None]
    pool.close()


@pytest.mark.parametrize(("idle", "kept"), [("abc", "acd"), ("c", "abd"), ("", "abc")])
async def test_a_full_pool_of_http2_drops_the_idle_one_that_was_used_least_lately(streams, idle, kept):
    pool = SharedConnections()
    for key, stream in zip("abc", streams, strict=False):
        call = pool.adopt(key, stream, None)
        if key in idle:
            call.release(complete=True)
    pool.call("a").release(complete=True)
    pool.adopt("d", streams[3], None).release(complete=True)
    await turns(5)
    assert "".join(key for key in "abcd" if pool.call(key)) == kept
    await pool.close()
