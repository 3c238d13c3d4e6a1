"""The secrets themselves, fetched through the supervisor."""

import math
import time
from collections.abc import Mapping

from gatekeeper import secret_sources
from gatekeeper.broker.injection import Injection
from gatekeeper.config import schema
from gatekeeper.errors import GatekeeperError
from gatekeeper.ipc import messages
from gatekeeper.ipc.channel import Channel
from gatekeeper.ipc.wire import UpstreamFailed

_FILE_SECONDS = 1.0  # how soon a replaced file is noticed


class Keyring:
    def __init__(self, credentials: Mapping[str, schema.Credential], supervisor: Channel) -> None:
        self._credentials = credentials
        self._supervisor = supervisor
        self._held: dict[str, tuple[Injection, float]] = {}

    async def injection(self, name: str) -> Injection:
        """Raises UpstreamFailed, so that the request gets a 502 and is not sent bare."""
        held, good_until = self._held.get(name, (None, 0.0))
        if held is not None and time.monotonic() < good_until:
            return held
        spec = self._credentials[name]
        try:
            opened = await self._supervisor.call(messages.OpenSecret(name), messages.SecretFile)
            secret = secret_sources.read_from(opened.file)
        except (GatekeeperError, secret_sources.SecretUnavailable) as error:
            raise UpstreamFailed(f"the source of credential '{name}' {error}") from None
        if held is None or held.secret != secret:
            held = Injection(spec, secret)
        self._held[name] = (
            held,
            time.monotonic() + (_FILE_SECONDS if spec.source.startswith("file:") else math.inf),
        )
        return held
