import pytest

from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Refused
from gatekeeper.postgres.startup import Cancel, is_opening, parse
from tests.lab.postgres import GSS_REQUEST, SSL_REQUEST, cancel, startup, with_length


@pytest.mark.parametrize(
    ("sent", "sent_on"),
    [
        (startup(user="a"), startup(user="a", database="a")),
        (startup(database="", user="a", replication="OFF", options=" "), startup(user="a", database="a")),
        (startup(user="é", database="b" * 63, TimeZone="UTC"), startup(user="é", database="b" * 63, TimeZone="UTC")),
        (startup(("_pq_.x", "1"), user="a", minor=9999), startup(user="a", database="a", minor=2)),
        (
            startup(user="a", options=r"-c a=1  -cb=x\ -crole=z --c-d=\\"),
            startup(user="a", database="a", options=r"-c a=1 -c b=x\ -crole=z -c c-d=\\"),
        ),
        (
            startup(user="a", options=b"-c a=\xa0-crole=z"),
            startup(user="a", database="a", options=b"-c a=\\\xa0-crole=z"),
        ),
    ],
)
def test_the_server_gets_a_packet_that_is_written_from_what_was_judged(sent, sent_on):
    assert parse(sent).packet == sent_on
    assert parse(sent).login == parse(sent_on).login


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        *(((name, "owner"), "sets `role`") for name in ("role", "ROLE")),
        (("Session_Authorization", "owner"), "sets `session_authorization`"),
        *((("replication", value), "replication") for value in ("database", "true", "1", "t", "")),
        *(((name, "b"), "must be given once") for name in ("user", "database", "User", "DATABASE", "Options")),
        (("Replication", "true"), "in lower case"),
        *(
            (("options", text), "sets `role`")
            for text in ("-c role=a", "-crole=a", "--role=a", "-c a=1\v--RoLe=a", r"-c r\ole=a", r"\-\c role=a")
        ),
        (("options", "--session-authorization=a"), "sets `session_authorization`"),
        (("options", "-c replication=true"), "sets `replication`"),
        *((("options", text), "no setting") for text in ("-ecrole=a", "-e", "other", "-c", "-c role", "-- a=1")),
        (("options", r"-c \ role=a"), "no setting"),
        (("role ", "a"), "not pairs"),
        (("", "a"), "not pairs"),
        (("application_name", "x" * 10_000), "longer than 10000"),
    ],
)
def test_what_could_change_the_session_is_refused(more, reason):
    assert parse(startup(("application_name", "role"), user="a", database="b")).login == Login("b", "a")
    with pytest.raises(Refused, match=reason):
        parse(startup(more, user="a", database="b"))


@pytest.mark.parametrize(
    ("packet", "reason"),
    [
        (startup(), "`user` is empty"),
        (startup(user="a", database="b" * 64), "`database` is longer than 63"),
        (startup(user="é" * 32), "`user` is longer than 63"),
        (startup(user=b"\xff"), "not printable"),
        (startup(user="a\x1b[2J"), "not printable"),
        (startup(user="a") + b"x", "not as long as it says"),
        (with_length(startup(user="a")[4:-1]), "not pairs"),
        (with_length(startup(user="a")[4:] + b"role\0b\0\0"), "not pairs"),
        (with_length(b"\0\2\0\0user\0a\0\0"), "version 3"),
        (SSL_REQUEST, "version 3"),
        (cancel(bytes(7)), "from 4 to 256"),
        (cancel(bytes(261)), "from 4 to 256"),
        (b"GET / HTTP/1.1\r\n\r\n", "not PostgreSQL's"),
    ],
)
def test_a_malformed_packet_is_refused(packet, reason):
    with pytest.raises(Refused, match=reason):
        parse(packet)


def test_a_key_for_cancelling_may_be_long():
    assert [parse(cancel(bytes(size))) for size in (8, 260)] == [Cancel(bytes(8)), Cancel(bytes(260))]


def test_a_client_is_known_by_its_first_bytes():
    assert all(map(is_opening, (SSL_REQUEST, GSS_REQUEST, startup(user="a"))))
    assert not any(map(is_opening, (b"\0", bytes(8), b"\x16\x03\x01\0\0\3user\0", b"GET /user\0")))
