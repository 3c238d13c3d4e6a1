"""Errors, by whose fault they are. Each one's message is shown as it is, without a traceback."""


class GatekeeperError(Exception):
    """Something could not be done. The message names the cause and, where there is one, the cure."""

    exit_status = 1


class UsageError(GatekeeperError):
    """The command line or the configuration is wrong."""

    exit_status = 2


class RunFailed(GatekeeperError):
    """gatekeeper's own failure in `run` or `exec`, told apart from the command's."""

    exit_status = 125


class PeerFailed(Exception):
    """The other end of a connection failed. That is neither a refusal nor gatekeeper's fault."""

    def __init__(self, reason: str, *, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class ClientFailed(PeerFailed):
    """The sandbox's end of a connection broke off, stalled or broke its protocol."""


class UpstreamFailed(PeerFailed):
    """A server could not be reached, broke off, stalled or broke its protocol."""


class TlsFailed(UpstreamFailed):
    """gatekeeper could not speak TLS with the server, though the client itself might."""
