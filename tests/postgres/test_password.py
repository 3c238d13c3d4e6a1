"""What the broker does with a role's password: proving that it knows it, and taking it out of a file."""

import asyncio
import hashlib
import socket
import threading
import time
from contextlib import suppress

import pytest

from gatekeeper.core.errors import UpstreamFailed
from gatekeeper.credentials.redaction import redacted
from gatekeeper.credentials.sources.renewing import Lease
from gatekeeper.credentials.types.postgres import PostgresCredential
from gatekeeper.net.stream import Stream
from gatekeeper.policy import schema
from gatekeeper.policy.logins import Login
from gatekeeper.postgres.login import log_in
from gatekeeper.postgres.startup import Startup
from tests.lab.postgres import Server


async def test_the_proof_is_not_worked_out_on_the_loop(monkeypatch):
    threads, derive, (near, far) = [], hashlib.pbkdf2_hmac, socket.socketpair()
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda *given: threads.append(threading.get_ident()) or derive(*given))

    def serve():
        with far, suppress(OSError):
            Server(None, "secret").session(far)

    serving = asyncio.create_task(asyncio.to_thread(serve))
    stream = await Stream.over(near, UpstreamFailed)
    try:
        greeting = await log_in(stream, Startup(Login("app", "a")), b"secret", time.monotonic() + 60)
    finally:
        stream.close()
        await serving
    assert greeting.messages[-1].kind == b"Z"
    assert len(set(threads)) == 2 and threading.get_ident() not in threads


@pytest.mark.parametrize("is_owner", [True, False])
@pytest.mark.parametrize(
    ("url", "is_replaced"),
    [
        ("postgresql://reader:{}@db.test/app", True),
        ('"postgres://reader:{}@DB.test:6432/app?sslmode=require"', True),
        ("postgresql+asyncpg://re%61der:{}@other.test:5432,a.db.test", True),
        ("postgresql://other:{}@db.test/app", False),
        ("postgresql://reader:{}@localhost/app", False),
    ],
)
async def test_a_short_or_encoded_password_is_taken_out_of_its_roles_urls(url, is_replaced, is_owner):
    async def fetch():
        return Lease(b"p@ss!", 3600)

    spec = schema.Credential("env:A", ("db.test", "*.db.test"), type="postgres", username="reader")
    replacement = await PostgresCredential("ro", spec, {"from": fetch}, None).replacement("gk-placeholder-ro")

    def file(*passwords):
        return "".join(f"URL{at}={url.format(each)}\n" for at, each in enumerate([*passwords, "${PASSWORD}"])).encode()

    result = redacted(file("p@ss!", "p%40ss!", "p%40ss%21"), [replacement], is_owner=is_owner)
    assert result == (file(*["gk-placeholder-ro"] * 3) if is_replaced else None)
