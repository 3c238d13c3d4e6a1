"""The chat process's entry point."""

import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache

from aiohttp.web import RouteDef

from gatekeeper.core.tasks import Tasks
from gatekeeper.credentials.sources import forms
from gatekeeper.credentials.sources.files import SecretUnavailable
from gatekeeper.credentials.sources.supervised import renewing_secrets
from gatekeeper.daemon.worker import Worker, WorkerSandbox, run_worker
from gatekeeper.ipc.channel import Handlers
from gatekeeper.ipc.messages.chat import Deliver, DeliverAlert, Delivery
from gatekeeper.ipc.messages.commands import TestChannel
from gatekeeper.ipc.messages.supervisor import AddSandbox, OpenSyslog, SecretFile, Setup
from gatekeeper.ipc.wire import CallFailed
from gatekeeper.linux import confine, seccomp
from gatekeeper.linux.files import Descriptor
from gatekeeper.notify.client import Client
from gatekeeper.notify.control import ControlClient
from gatekeeper.notify.dispatcher import Dispatcher
from gatekeeper.notify.hub import tokens
from gatekeeper.notify.hub.hosts import Hosts
from gatekeeper.notify.hub.page import HubPage
from gatekeeper.notify.hub.posting import Posting
from gatekeeper.notify.hub.service_accounts import ServiceAccounts
from gatekeeper.notify.hub.sessions import SharedSignIn
from gatekeeper.notify.hub.uplink import Uplink
from gatekeeper.notify.page.routes import Page
from gatekeeper.notify.page.sign_in import SignIn
from gatekeeper.notify.server import serve
from gatekeeper.policy import schema
from gatekeeper.policy.hub import PREFIX
from gatekeeper.policy.sandbox_policy import SandboxPolicy

_server_context = lru_cache(maxsize=1)(forms.server_context)


class Chat(Worker[WorkerSandbox]):
    """The worker that holds the chat tokens and serves the approval page: for one host, or as the hub."""

    def __init__(self, link: socket.socket) -> None:
        from_control: Handlers = {
            Deliver: lambda message: self._send(message, self._dispatcher.deliver),
            DeliverAlert: lambda message: self._send(message, self._dispatcher.alert),
            TestChannel: lambda message: self._send(message, self._dispatcher.test),
        }
        super().__init__(link, {"control": from_control})
        self._listening = Tasks()
        self._uplink: Uplink | None = None

    async def start(self, setup: Setup) -> None:
        config = self.policy.config
        self._secrets = renewing_secrets(self.supervisor, config)
        self._client = Client(self.policy, self.roots, self._read_secret, self._open_syslog)
        self._dispatcher = Dispatcher(config, setup.node, self._client, self._read_secret)
        control, routes = self._start_hub(setup) if config.is_hub else self._start_host(setup)
        for channel in self._dispatcher.channels.values():
            self._listening.start(channel.listen(control))
        if setup.listener is not None:
            self._server = await serve(
                setup.listener.into_socket(), routes, self._dispatcher.channels, control, self._tls
            )

    def _start_host(self, setup: Setup) -> tuple[ControlClient, list[RouteDef]]:
        """Gives where the channels' clicks go, and what the web listener serves besides their callbacks."""
        config, control = self.policy.config, ControlClient(self.peers["control"])
        if config.hub is not None:
            self._uplink = Uplink(config.hub, setup.daemon, self._client, self._read_secret, self.peers["control"])
            self._uplink.start()
        if config.web is None or config.web.page == "off":
            return control, []
        sign_in = SignIn(config.web, config.people, config.web.base_url(setup.node), self._read_secret)
        return control, Page(config.web, setup.node, sign_in, control).routes()

    def _start_hub(self, setup: Setup) -> tuple[ControlClient, list[RouteDef]]:
        config = self.policy.config
        checks: list[tokens.TokenCheck] = [self._check_token]
        if config.kubernetes is not None:
            checks.append(ServiceAccounts(config.kubernetes, self._read_secret).node_of)
        hosts = Hosts(config, Posting(self._dispatcher, self._read_key), checks)
        routes = hosts.routes()
        if config.web is not None and config.web.page != "off":
            url = config.web.base_url(setup.node)
            sign_in = SharedSignIn(config.web, config.people, url, self._read_secret, self._read_key)
            routes += HubPage(config.web, setup.node, sign_in, hosts).routes()
        return ControlClient(hosts), routes

    def counts(self) -> Mapping[tuple[str, ...], int]:
        return self._uplink.counts() if self._uplink else {}

    async def _send[M: (Deliver, DeliverAlert, TestChannel)](
        self, message: M, send: Callable[[M], Awaitable[Delivery]]
    ) -> Delivery:
        if self._uplink is None or not message.channel.startswith(PREFIX):
            return await send(message)
        return await (self._uplink.test(message) if isinstance(message, TestChannel) else self._uplink.send(message))

    async def _read_key(self) -> bytes:
        return forms.signing_key(await self._read_secret(schema.HUB_SECRET))

    async def _check_token(self, token: str) -> str | None:
        return tokens.node_of(await self._read_key(), token, self.policy.config.revoked)

    async def open_sandbox(self, policy: SandboxPolicy, message: AddSandbox) -> WorkerSandbox:
        raise CallFailed("chat is told of no sandbox")

    async def _read_secret(self, key: schema.SourceKey) -> bytes:
        try:
            return await self._secrets[key].get()
        except CallFailed as error:
            raise SecretUnavailable(str(error)) from None

    async def _tls(self) -> ssl.SSLContext | None:
        return _server_context(await self._read_secret(("web", "tls"))) if ("web", "tls") in self._secrets else None

    async def _open_syslog(self, channel: int) -> Descriptor:
        return (await self.supervisor.call(OpenSyslog(channel), SecretFile)).file


def _confine() -> None:
    seccomp.library()
    confine.confine("chat", network=True)
    seccomp.restrict_networked()


if __name__ == "__main__":
    run_worker(_confine, Chat)
