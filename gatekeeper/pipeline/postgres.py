"""A crossing that is a connection to PostgreSQL. The proxy judges it, and the broker judges it again and logs in."""

import time
from contextlib import suppress

from gatekeeper.core.errors import ClientFailed, UpstreamFailed
from gatekeeper.net.stream import Stream
from gatekeeper.pipeline.crossing import INTERNAL_ERROR, Crossing, is_expected
from gatekeeper.policy.logins import Login
from gatekeeper.policy.model import Refused, Verdict, refusal
from gatekeeper.postgres import messages, startup
from gatekeeper.postgres.relay import Relay

KIND = "postgres"


class PostgresCrossing(Crossing, kw_only=True):
    """A client that has sent `packet`, inside TLS or not. It asks for a session, or to cancel what one is doing."""

    noun = "connection"
    retry_advice = "Connect again."

    client: Stream
    packet: bytes
    opening: startup.Startup | startup.Cancel | None = None  # the packet, once it has been read
    session: Relay | None = None  # once the client has been told that it is logged in

    @property
    def login(self) -> Login | None:
        return self.opening.login if isinstance(self.opening, startup.Startup) else None

    def identify(self) -> None:
        self.opening = startup.parse(self.packet)
        if self.login is not None:
            self.details = {"database": self.login.database, "role": self.login.user}

    def judge(self) -> Verdict:
        if self.login is not None:
            return self.host_rules.judge_login(self.login, time.time())
        return self.host_rules.barred or self.judge_cancel()

    def judge_cancel(self) -> Verdict:
        return Verdict("allow", "the broker knows which session it would cancel")

    def size(self, *, with_kept: bool = False) -> int:
        return len(self.packet)

    def has_left(self) -> bool:
        return self.client.reader.has_finished

    async def check(self) -> object:
        """Raise if its password cannot be had. It is its own `Authentication`, in the broker."""
        raise NotImplementedError

    async def attach(self) -> None:
        """Fetch its password."""
        raise NotImplementedError

    async def answer(self, error: Exception) -> None:
        if not isinstance(error, ClientFailed):
            self._tell(error)

    def release(self) -> None:
        if self.error is not None and self.is_given_up:  # the rules have turned against it
            self._tell(Refused(refusal(self.error)))
        self.client.close()
        self.session = None

    def _tell(self, error: Exception) -> None:
        if not isinstance(self.opening, startup.Cancel) and (self.session is None or self.session.is_between_messages):
            answer(self.client, error, has_logged_in=self.session is not None)


def answer(client: Stream, error: Exception, *, has_logged_in: bool = False) -> None:
    """End a connection with an error that the client prints.

    A login's error comes after the word that authentication is over. Before that, libpq would take it for a reason to
    connect again with or without TLS, and so be judged and held twice. The exception is a server that cannot be
    had: only an error before that word makes libpq try its next host, and pg_isready fail.
    """
    code, text = messages.CONNECTION_FAILURE, str(error) if is_expected(error) else INTERNAL_ERROR
    if isinstance(error, Refused):
        code, text = messages.INSUFFICIENT_PRIVILEGE, f"{error.verdict.reason}. {error.verdict.next or ''}".rstrip()
    elif isinstance(error, messages.ServerError):
        code = error.code
    elif isinstance(error, UpstreamFailed) and not has_logged_in:
        code = messages.CANNOT_CONNECT_NOW
    if not has_logged_in and code != messages.CANNOT_CONNECT_NOW:
        client.writer.write(bytes(messages.AUTHENTICATED))
    client.writer.write(bytes(messages.fatal(code, text)))
    with suppress(ClientFailed):
        client.writer.send()
