"""What every type of channel has."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from gatekeeper.alert import Alert
from gatekeeper.approval import Approval
from gatekeeper.chat.client import Client, ReadSecret
from gatekeeper.config import schema
from gatekeeper.ipc import messages
from gatekeeper.sources import forms
from gatekeeper.sources.files import one_line

type Decide = Callable[[messages.Click], Awaitable[None]]

BADLY_SIGNED = 401, {"error": "the signature is wrong, or more than five minutes old"}


class News(NamedTuple):
    """`handle` is what the last delivery of this approval to this channel gave, if there was one."""

    id: str
    state: str
    time: float
    approval: Approval
    link: str | None
    handle: str | None = None


class Channel(ABC):
    def __init__(self, index: int, config: schema.Config, client: Client, read_secret: ReadSecret) -> None:
        self.spec = config.notify[index]
        self.client = client
        self.index = index
        self._read_secret = read_secret

    @abstractmethod
    async def deliver(self, news: News) -> str:
        """Gives a handle for the message. Raises GatekeeperError."""

    @abstractmethod
    async def alert(self, notice: str, alert: Alert) -> None:
        """Raises GatekeeperError."""

    async def called_back(self, headers: Mapping[str, str], body: bytes, decide: Decide) -> tuple[int, object]:
        """The status and JSON content of the answer."""
        return 404, {"error": "this channel takes no callbacks"}

    async def listen(self, decide: Decide) -> None:
        """Take clicks for ever, if they come over a connection that the channel opens itself."""
        return

    async def secret(self, key: str) -> bytes:
        return await self._read_secret(("notify", self.index, key))

    async def token(self, key: str) -> str:
        return one_line(await self.secret(key)).decode("latin-1")

    async def url(self) -> str:
        return forms.webhook_url(await self.secret("url")) if "url" in self.spec.sources() else self.spec.url or ""
