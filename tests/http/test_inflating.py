import gzip
import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.core import limits
from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.http.inflating import Inflated
from tests.splits import damaged, pieces_of, splits

TEXT = b"".join(b"line %d\n" % number for number in range(300))


class Pieces:
    sized, trailers = False, ()

    def __init__(self, pieces):
        self.pieces, self.done = list(pieces), False

    def take(self):
        self.done = len(self.pieces) <= 1
        return self.pieces.pop(0) if self.pieces else b""


def inflate(pieces):
    body, taken = Inflated(Pieces(pieces)), []
    while not body.done:
        taken.append(body.take())
    assert max(map(len, taken)) <= limits.STREAM_BUFFER_BYTES
    return b"".join(taken)


@given(st.lists(st.sampled_from([b"", b"a", TEXT]), min_size=1, max_size=4), st.data())
def test_members_are_joined_however_they_arrive(members, data):
    assert inflate(data.draw(splits(b"".join(map(gzip.compress, members))))) == b"".join(members)


@pytest.mark.parametrize("size", [1000, 65536, 262144, 10**7])
@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_a_large_body_is_inflated_in_bounded_pieces(size, pack):
    text = bytes(4 * limits.STREAM_BUFFER_BYTES) + random.Random(0).randbytes(300_000) + bytes(10**6)
    assert inflate(pieces_of(pack(text), size)) == text


@given(damaged(gzip.compress(TEXT, mtime=0)))
def test_a_damaged_body_fails_or_is_unchanged(packed):
    try:
        assert inflate([packed]) == TEXT
    except UpstreamFailed as error:
        assert "compressed response" in str(error)


def test_an_event_is_passed_on_as_soon_as_it_is_flushed():
    packer = zlib.compressobj(wbits=31)
    events = [b"data: %d\n\n" % number for number in range(5)]
    body = Inflated(Pieces([*(packer.compress(each) + packer.flush(zlib.Z_SYNC_FLUSH) for each in events), b""]))
    assert [body.take() for _ in events] == events


@pytest.mark.parametrize("member", [b"", b"a"])
def test_a_flood_of_empty_members_is_given_up_early(member):
    source = Pieces(pieces_of(gzip.compress(member) * 500_000, 65536))
    count, body = len(source.pieces), Inflated(source)
    with pytest.raises(UpstreamFailed, match="too many members"):
        while not body.done:
            body.take()
    assert len(source.pieces) == count - 1


def test_a_member_for_each_line_of_a_log_is_no_flood():
    line = b"a line of an ordinary log\n"
    assert inflate([gzip.compress(line) * 5000]) == line * 5000
