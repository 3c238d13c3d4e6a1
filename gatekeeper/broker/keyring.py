"""The secrets themselves, fetched through the supervisor."""

import math
import time

from gatekeeper import secret_sources
from gatekeeper.broker.injection import Injection
from gatekeeper.config import schema
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Channel
from gatekeeper.ipc.wire import UpstreamFailed

_FILE_SECONDS = 1.0  # how soon a replaced file is noticed


class Keyring:
    def __init__(self, config: schema.Config, supervisor: Channel) -> None:
        self._credentials = config.credentials
        self._proxy = config.upstream.proxy
        self._supervisor = supervisor
        self._held: dict[str, tuple[Injection, float]] = {}

    async def for_corporate_proxy(self) -> Injection | None:
        if self._proxy is None or self._proxy.password is None:
            return None
        try:
            opened = await self._supervisor.call(messages.OpenProxyPassword(), messages.SecretFile)
            return Injection.for_proxy(self._proxy, secret_sources.read_from(opened.file))
        except GatekeeperError as error:
            raise UpstreamFailed(f"the corporate proxy's password {error}") from None

    async def injection(self, name: str) -> Injection:
        """Raises UpstreamFailed, so that the request gets a 502 and is not sent bare."""
        held, good_until = self._held.get(name, (None, 0.0))
        if held is not None and time.monotonic() < good_until:
            return held
        spec = self._credentials[name]
        try:
            opened = await self._supervisor.call(messages.OpenSecret(name), messages.SecretFile)
            secret = secret_sources.read_from(opened.file)
        except GatekeeperError as error:
            raise UpstreamFailed(f"the source of credential '{name}' {error}") from None
        if held is None or held.secret != secret:
            held = Injection.of(spec, secret)
        self._held[name] = (
            held,
            time.monotonic() + (_FILE_SECONDS if spec.source.startswith("file:") else math.inf),
        )
        return held
