"""Opening secrets for the workers, and keeping their files from the sandboxes."""

import asyncio
import socket

import msgspec

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.credentials.sources import files
from gatekeeper.credentials.sources.commands import Command
from gatekeeper.ipc.forking import in_child
from gatekeeper.ipc.messages.supervisor import OpenSecret, SecretFile
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.policy import schema
from gatekeeper.policy.cluster_schema import KubeContext

BROKER_SECTIONS = ("credentials", "vault", "upstream")
CHAT_SECTIONS = ("notify", "people", "web", "upstream", "hub")
EXPORT_SECTIONS = ("export", "upstream")


class Secrets:
    """Opens the configuration's secret sources. The supervisor passes the descriptors on without reading them."""

    def __init__(self, config: schema.Config) -> None:
        self._channels = config.notify
        self._sources = {key: source for key, source in config.sources().items() if source.kind != "vault"}
        self._commands = {key: Command(source.text) for key, source in self._sources.items() if source.kind == "exec"}
        self._contexts: dict[schema.SourceKey, KubeContext] = {
            ("credentials", name, "from"): spec.kubeconfig
            for name, spec in config.credentials.items()
            if spec.kubeconfig
        }
        self._running = {key: asyncio.Lock() for key in (*self._commands, *self._contexts)}

    async def open(self, sections: tuple[str, ...], message: OpenSecret) -> SecretFile:
        """Opens one secret, if it is in one of the sections of the configuration that the caller may read."""
        key = message.key
        if key not in self._sources or key[0] not in sections:
            raise files.SecretUnavailable("is not configured")
        if key in self._contexts:
            async with self._running[key]:
                return await _log_in(self._contexts[key], self._sources[key].timeout)
        if key not in self._commands:
            return SecretFile(files.open_source(self._sources[key].text))
        async with self._running[key]:
            return SecretFile(await self._commands[key].output(self._sources[key].timeout))

    def open_syslog(self, channel: int) -> Descriptor:
        """Connects to a channel's local socket, which chat cannot see."""
        address = self._channels[channel].syslog_address if 0 <= channel < len(self._channels) else ""
        problem = "it is not configured"
        for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM) if address.startswith("/") else ():
            with socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as sock:
                try:
                    sock.connect(address)
                    return Descriptor(sock.detach())
                except OSError as error:
                    problem = error.strerror or str(error)
        raise GatekeeperError(f"cannot reach syslog at {address}: {problem}")

    def hidden_paths(self) -> list[str]:
        paths = [str(path) for source in self._sources.values() if (path := files.path_of(source.text))]
        paths += [path for context in self._contexts.values() for path in (*context.files, *context.secret_files)]
        return [*paths, *(path for command in self._commands.values() for path in command.data_files())]

    def public_paths(self) -> list[str]:
        return [path for context in self._contexts.values() for path in context.public_files]

    def code_paths(self) -> list[str]:
        contexts = self._contexts.values()
        commands = [*self._commands.values(), *(Command(context.program) for context in contexts if context.program)]
        choosing = {path for context in contexts for path in context.code_paths}
        return sorted(choosing | {path for command in commands for path in command.code_paths()})


async def _log_in(context: KubeContext, seconds: float) -> SecretFile:
    from gatekeeper.credentials.sources.kube_login import log_in  # slow to import

    return await in_child(lambda: SecretFile(sealed_file(msgspec.json.encode(log_in(context)))), SecretFile, seconds)
