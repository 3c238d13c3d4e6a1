"""Calling chat services, the hub and log stores. Their URLs can be secrets, so no error quotes one, or a reply."""

import os
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from ipaddress import ip_address
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohappyeyeballs
import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver, ResolveResult
from cachetools import LRUCache
from yarl import URL

from gatekeeper import __version__
from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.credentials.sources import forms
from gatekeeper.linux.files import Descriptor
from gatekeeper.net.lookup import Lookups
from gatekeeper.net.roots import Roots
from gatekeeper.policy import schema
from gatekeeper.policy.addresses import Address, AddressClass, classify
from gatekeeper.policy.compiled import Policy
from gatekeeper.policy.names import is_address, is_loopback

type ReadSecret = Callable[[schema.SourceKey], Awaitable[bytes]]
type OpenSyslog = Callable[[int], Awaitable[Descriptor]]

_CALLS_TO_ONE_SERVICE = 100  # at once; on the hub, a slow service must not take the connections of the others
_GONE_SECONDS = 3600.0
_CONTEXTS = 16
_ABOUT_ONE_MESSAGE = (400, 409, 413, 415, 422)


class Undelivered(GatekeeperError):
    """A message did not get through. `channel_wide` means that others would fail too."""

    def __init__(self, problem: str, *, channel_wide: bool = True, retry_after: float = 0) -> None:
        super().__init__(problem)
        self.channel_wide = channel_wide
        self.retry_after = retry_after


class Reply(NamedTuple):
    """A service's answer."""

    status: int
    content: dict[str, Any]  # empty unless the body is a JSON object
    retry_after: float
    body: bytes = b""
    content_type: str = ""

    def check(self) -> "Reply":
        if 200 <= self.status < 300:
            return self
        wait = _GONE_SECONDS if self.status == 410 else self.retry_after
        wide = self.status not in _ABOUT_ONE_MESSAGE
        raise Undelivered(f"the service answered {self.status}", channel_wide=wide, retry_after=wait)


class _Resolver(AbstractResolver):
    """aiohttp's resolver, by gatekeeper's own look-ups. It refuses a metadata address."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._lookups = Lookups(policy.config.upstream.nameservers)

    def vet(self, address: Address) -> None:
        if classify(address, self._policy.metadata) is AddressClass.METADATA:
            raise Undelivered("its host leads to a cloud metadata address")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        addresses, _, failure = await self._lookups.find_configured(host)
        if not addresses:
            raise Undelivered(f"its host cannot be resolved: {failure}")
        results = []
        for address in addresses:
            self.vet(address)
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            results.append(ResolveResult(hostname=host, host=str(address), port=port, family=family, proto=0, flags=0))
        return results

    async def close(self) -> None:
        return


class Client:
    """Makes every such connection, by the configuration's name servers, roots and corporate proxy."""

    def __init__(
        self, policy: Policy, roots: Roots, read_secret: ReadSecret, open_syslog: OpenSyslog | None = None
    ) -> None:
        self._roots = roots
        self._contexts = LRUCache[bytes, ssl.SSLContext](_CONTEXTS)
        self._open_syslog = open_syslog
        self._policy = policy
        self._read_secret = read_secret
        self._resolver = _Resolver(policy)
        connector = aiohttp.TCPConnector(
            resolver=self._resolver,
            ssl=roots.context(http2=False),
            use_dns_cache=False,
            limit=0,
            limit_per_host=_CALLS_TO_ONE_SERVICE,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"gatekeeper/{__version__}"},
            timeout=aiohttp.ClientTimeout(total=limits.SERVICE_SECONDS),
        )

    async def send(
        self,
        method: str,
        url: str,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> Reply:
        """Sends a body, which is JSON unless a header says otherwise. Raises Undelivered if there is no reply."""
        headers = {"Content-Type": "application/json; charset=utf-8", **(headers or {})}
        try:
            route = await self._route(url)
            if tls is not None:
                route["ssl"] = tls
            exact = URL(url, encoded=True)  # its query may be signed, so no escape in it is undone
            async with self._session.request(
                method, exact, data=body, headers=headers, allow_redirects=False, **route
            ) as response:
                data = bytearray()
                while len(data) < limits.SERVICE_REPLY_BYTES and (piece := await response.content.read(limits.MIB)):
                    data += piece
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Undelivered(describe(error)) from None
        content = {}
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            content = msgspec.json.decode(data, type=dict[str, Any])
        stated = response.headers.get("Retry-After"), content.get("retry_after")
        return Reply(response.status, content, max(map(_seconds, stated)), bytes(data), response.content_type)

    async def open_local(self, channel: int) -> socket.socket:
        if self._open_syslog is None:
            raise Undelivered("this process cannot reach a local socket")
        try:
            return (await self._open_syslog(channel)).into_socket()
        except GatekeeperError as error:
            raise Undelivered(str(error)) from None

    async def connect(self, host: str, port: int, kind: socket.SocketKind) -> socket.socket:
        """A socket to the first of a host's vetted addresses that answers. It uses no corporate proxy."""
        found = [(each["family"], kind, 0, "", (each["host"], port)) for each in await self._resolver.resolve(host)]
        return await aiohappyeyeballs.start_connection(found, happy_eyeballs_delay=limits.NEXT_ADDRESS_SECONDS)

    def tls(self, certificate: bytes | None) -> ssl.SSLContext:
        """A context that names no protocol, and shows this PEM chain and key to a server that asks."""
        if (pem := certificate or b"") not in self._contexts:
            context = self._roots.new_context()
            try:
                self._contexts[pem] = forms.with_certificate(context, pem) if pem else context
            except GatekeeperError as error:
                raise Undelivered(f"the source of `client_certificate` {error}") from None
        return self._contexts[pem]

    async def addresses_of(self, host: str) -> list[str | None]:
        """Every address of a host; or only None, if it is for the corporate proxy to look it up."""
        proxy = self._proxy_for(host)
        if proxy is not None and proxy.lookup == "proxy":
            return [None]
        return [result["host"] for result in await self._resolver.resolve(host)]

    async def open_websocket(
        self, url: str, address: str | None = None, **options: Any
    ) -> aiohttp.ClientWebSocketResponse:
        """`address` is the one to use, of those that the URL's host has. The options are aiohttp's."""
        target = URL(url)
        options = {"heartbeat": 30, "max_msg_size": limits.SERVICE_REPLY_BYTES, **options, **await self._route(url)}
        if address is not None:
            options["headers"] = {**options.get("headers", {}), "Host": urlsplit(url).netloc}
            options["server_hostname"] = target.raw_host if target.scheme == "https" else None
            target = target.with_host(address)
        opened: aiohttp.ClientWebSocketResponse = await self._session.ws_connect(target, **options)
        return opened

    async def close(self) -> None:
        await self._session.close()

    def _proxy_for(self, host: str) -> schema.Proxy | None:
        is_direct = is_loopback(host) or any(self._policy.bypassed.find(host))
        return None if is_direct else self._policy.config.upstream.proxy

    async def _route(self, url: str) -> dict[str, Any]:
        host = urlsplit(url).hostname or ""
        if is_address(host):
            self._resolver.vet(ip_address(host))
        if (proxy := self._proxy_for(host)) is None:
            return {}
        if proxy.password is None:
            return {"proxy": proxy.url}
        token = proxy.basic_token(await self._read_secret(schema.PROXY_PASSWORD)).decode()
        return {"proxy": proxy.url, "proxy_headers": {"Proxy-Authorization": f"Basic {token}"}}


def describe(error: Exception) -> str:
    match error:
        case GatekeeperError():
            return str(error)
        case TimeoutError():
            return "the service did not answer in time"
        case aiohttp.ClientConnectorCertificateError():
            return "the service's certificate was not accepted"
        case aiohttp.ClientHttpProxyError():
            return f"the corporate proxy answered {error.status}"
        case OSError(errno=int(number)) if not isinstance(error, aiohttp.ClientSSLError):
            return f"the service cannot be reached: {os.strerror(number)}"
    return f"the call to the service failed ({type(error).__name__})"


def _seconds(stated: object) -> float:
    """The seconds to wait, from a Retry-After that gives a number or a date."""
    with suppress(ValueError, TypeError, OverflowError):
        try:
            seconds = float(str(stated))
        except ValueError:
            seconds = parsedate_to_datetime(str(stated)).timestamp() - time.time()
        if seconds > 0:
            return min(seconds, 86400)
    return 0
