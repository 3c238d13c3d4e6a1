"""Opening secrets for the workers, and keeping their files from the sandboxes."""

import asyncio

from gatekeeper.config import schema
from gatekeeper.ipc import messages
from gatekeeper.sources import files
from gatekeeper.sources.commands import Command

BROKER_SECTIONS = ("credentials", "vault", "upstream")
CHAT_SECTIONS = ("notify", "people", "web", "upstream")


class Secrets:
    def __init__(self, config: schema.Config) -> None:
        self._sources = {key: source for key, source in config.sources().items() if source.kind != "vault"}
        self._commands = {key: Command(source.text) for key, source in self._sources.items() if source.kind == "exec"}
        self._running = {key: asyncio.Lock() for key in self._commands}

    async def open(self, sections: tuple[str, ...], message: messages.OpenSecret) -> messages.SecretFile:
        """`sections` are the parts of the configuration whose secrets the caller may have."""
        key = message.key
        if key not in self._sources or key[0] not in sections:
            raise files.SecretUnavailable("is not configured")
        if key not in self._commands:
            return messages.SecretFile(files.open_source(self._sources[key].text))
        async with self._running[key]:
            return messages.SecretFile(await self._commands[key].output(self._sources[key].timeout))

    def hidden_paths(self) -> list[str]:
        paths = [str(path) for source in self._sources.values() if (path := files.path_of(source.text))]
        return [*paths, *(path for command in self._commands.values() for path in command.data_files())]

    def code_paths(self) -> list[str]:
        return sorted({path for command in self._commands.values() for path in command.code_paths()})
