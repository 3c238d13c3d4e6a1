"""All that the supervisor derives from one loading of the configuration."""

import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.daemon.supervisor.authorities import load_authorities
from gatekeeper.daemon.supervisor.secrets import Secrets
from gatekeeper.ipc.forking import in_child
from gatekeeper.ipc.messages.commands import Flag
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.ipc.messages.supervisor import ConfigFiles
from gatekeeper.ipc.wire import Message
from gatekeeper.linux import namespaces
from gatekeeper.linux.files import Descriptor, create_once, sealed_file
from gatekeeper.pki import anchors, trust
from gatekeeper.policy.advice import ConfigOrigin
from gatekeeper.policy.clusters import clusters_of
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.git_remotes import https_only_hosts
from gatekeeper.policy.sandbox_policy import SandboxPolicy
from gatekeeper.policy.schema import Config, Hub

_LOAD_SECONDS = 50.0


type AddFlags = Callable[[Config, Sequence[Flag]], Config]


class Source(msgspec.Struct, frozen=True):
    """Where a daemon's configuration comes from.

    A private daemon has `add_flags`, which adds its run's flags to a configuration, and `flags`, which reloads gave.
    """

    file: Path | None
    add_flags: AddFlags | None = None
    flags: tuple[Flag, ...] = ()
    hub: Hub | None = None  # in place of the file's

    @property
    def origin(self) -> ConfigOrigin:
        return "serve" if self.add_flags is None else "file" if self.file else "flags"

    def read(self) -> Config:
        from gatekeeper.config.load import load
        from gatekeeper.credentials.sources.checks import check_sources

        if self.file and self.file.exists() and not self.file.is_file():  # a spent pipe would read as no rules
            raise GatekeeperError(f"{self.file} is not a regular file, so it cannot be read again")
        config = load(self.file, check_sources, hub=self.hub) if self.file else Config()
        return self.add_flags(config, self.flags) if self.add_flags else config


class _Loaded(Message, frozen=True):
    """The reply of the child that reads the file."""

    config: Descriptor


class LoadedConfig:
    """A configuration with its policy, secrets, CAs and trusted roots. Making one may raise OSError."""

    def __init__(self, config: Config, source: Source, state: StateDir) -> None:
        if config.launchers and not namespaces.is_real_root() and source.origin == "serve":
            raise GatekeeperError("`launchers` needs a daemon that runs as root")
        if config.is_hub:
            raise UsageError(f"{source.file} has `secret`, so it is a hub's file; use `gatekeeper hub serve`")
        self.config = config
        self.source = source
        self.policy = Policy(config)
        self.secrets = Secrets(config)
        self.authorities = load_authorities(config, state)
        roots = trust.roots(config.upstream.ca_files)
        self.trusted = self.authorities[0].certificates + anchors.with_roots(roots, config.upstream.ca_files)
        self._state = state
        self._roots = sealed_file(roots.encode())
        self._trust_bundle = sealed_file(self.trusted.encode())
        self._config = sealed_file(msgspec.msgpack.encode(config))
        create_once(state.policies / f"{self.policy.digest}.json", self.policy.canonical, 0o600)

    def config_files(self) -> ConfigFiles:
        return ConfigFiles(self._config.copy(), self._roots.copy(), self.source.origin)

    def files(self) -> list[str]:
        """The files and folders that it was read from."""
        certificates = (*self.config.upstream.ca_files, *self.secrets.public_paths())
        return [*certificates, *self.config.include, *map(str, filter(None, [self.source.file]))]

    def provisions(self, policy: SandboxPolicy) -> Provisions:
        config = self.config
        return Provisions(
            trust_bundle=self._trust_bundle.copy(),
            placeholders=policy.placeholders.variables,
            hidden_paths=[str(self._state.path), *self.secrets.hidden_paths()],
            read_only_paths=self.files(),
            code_paths=self.secrets.code_paths(),
            defaults=config.sandbox,
            authority=self.authorities[0].id,
            warning=self.policy.announcement(),
            page=page_address(config),
            git_hosts=https_only_hosts(policy),
            clusters=clusters_of(policy),
        )

    async def next(self, flags: Sequence[Flag]) -> "LoadedConfig":
        """Loads the same source again, as it is now and with these flags too. Raises GatekeeperError."""
        source = msgspec.structs.replace(self.source, flags=tuple(dict.fromkeys([*self.source.flags, *flags])))
        config = await read_in_child(source.read)
        for (key, old), new in zip(_fixed(self.config).items(), _fixed(config).values(), strict=True):
            if old != new:
                raise GatekeeperError(f"{source.file}: `{key}` cannot be changed by a reload; restart the daemon")
        try:
            return LoadedConfig(config, source, self._state)
        except OSError as error:
            raise self._state.unusable(error) from None


async def read_in_child(read: Callable[[], Config]) -> Config:
    """Reads a configuration without holding up this process, or leaving in it the secrets that were checked."""
    loaded = await in_child(lambda: _Loaded(sealed_file(msgspec.msgpack.encode(read()))), _Loaded, _LOAD_SECONDS)
    return msgspec.msgpack.decode(loaded.config.read_all(), type=Config)


def page_address(config: Config) -> str | None:
    """Where approvers find the approval page, if there is one."""
    return config.web.base_url(socket.gethostname()) if config.web and config.web.page != "off" else None


def _fixed(config: Config) -> dict[str, object]:
    return {
        "dns.pool": config.dns.pool,
        "daemon.proxies": config.daemon.proxies,
        "daemon.metrics": config.daemon.metrics,
    }
