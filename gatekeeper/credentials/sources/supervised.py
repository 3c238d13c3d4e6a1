"""Reading a source that the supervisor opens for a worker."""

import math
from functools import partial

import msgspec

from gatekeeper.core import limits
from gatekeeper.credentials.sources import files, mistakes
from gatekeeper.credentials.sources.logins import Login
from gatekeeper.credentials.sources.renewing import Lease, Renewing
from gatekeeper.ipc.channel import Channel
from gatekeeper.ipc.messages.supervisor import OpenSecret, SecretFile
from gatekeeper.policy.schema import Config, Source, SourceKey

_FILE_SECONDS = 1.0  # how soon a replaced file is noticed


async def fetch_secret(supervisor: Channel, key: SourceKey, source: Source) -> Lease[bytes]:
    """Read a secret. Raises GatekeeperError, with a message that continues a sentence about the source."""
    opened = await supervisor.call(OpenSecret(key), SecretFile, source.timeout + limits.CALL_SECONDS)
    if source.is_kubeconfig:
        login = opened.file.read_all()
        return Lease(login, msgspec.json.decode(login, type=Login).seconds)
    seconds = {"env": math.inf, "exec": source.cache}.get(source.kind, _FILE_SECONDS)
    secret = files.read_from(opened.file)
    if key[0] != "credentials":  # the broker checks those, by their type
        mistakes.check(key, secret)
    return Lease(secret, seconds)


def renewing_secrets(supervisor: Channel, config: Config) -> dict[SourceKey, Renewing[bytes]]:
    """Each source of a configuration. None is read before it is used."""
    return {key: Renewing(partial(fetch_secret, supervisor, key, source)) for key, source in config.sources().items()}
