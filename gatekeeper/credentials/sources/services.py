"""How a credential calls Vault or a token endpoint."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.policy.model import Headers

JSON = (b"Content-Type", b"application/json")

type BeforeSending = Callable[[], Awaitable[None]]  # called once the server is reached and verified


class ServiceFailed(GatekeeperError):
    """A call to a service failed. The message never quotes its reply, which could hold a secret."""


class Reply(NamedTuple):
    """A service's response."""

    status: int
    content: Any  # None unless the body is JSON

    def field(self, *path: str) -> Any:
        value = self.content
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value


class Services(Protocol):
    """An HTTP client for services."""

    async def call(
        self,
        what: str,
        method: str,
        url: str,
        headers: Headers,
        body: bytes = b"",
        before_sending: BeforeSending | None = None,
    ) -> Reply:
        """Make a request, or raise ServiceFailed. `what` names the service in errors."""
