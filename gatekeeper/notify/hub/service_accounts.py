"""A Kubernetes service account's token as a host's proof. The API server says whose it is, and for which node."""

import asyncio
import ssl
from functools import lru_cache

import aiohttp
import msgspec

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.notify.client import ReadSecret, describe
from gatekeeper.notify.hub.tokens import NODE, BadToken
from gatekeeper.policy import schema

_PATH = "/apis/authentication.k8s.io/v1/tokenreviews"
_NODE_NAME = "authentication.kubernetes.io/node-name"
_AT_ONCE = 16


class _User(msgspec.Struct, frozen=True):
    username: str = ""
    extra: dict[str, list[str]] = {}


class _Status(msgspec.Struct, frozen=True):
    authenticated: bool = False
    audiences: list[str] = []
    user: _User = _User()


class _Review(msgspec.Struct):
    status: _Status


class ServiceAccounts:
    """Calls the API server directly, and trusts the cluster's CA for that alone."""

    def __init__(self, settings: schema.Kubernetes, read_secret: ReadSecret) -> None:
        self._settings = settings
        self._read_secret = read_secret
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=_AT_ONCE))

    async def node_of(self, token: str) -> str | None:
        """A TokenCheck."""
        if token.count(".") != 2 or not token.isascii():
            return None
        status, audience = await self._review(token), self._settings.audience
        if not status.authenticated or audience not in status.audiences:
            raise BadToken(f"Kubernetes does not accept the token for the audience {audience}")
        if status.user.username != f"system:serviceaccount:{self._settings.service_account.replace('/', ':')}":
            raise BadToken(f"the token is not of the service account {self._settings.service_account}")
        match status.user.extra.get(_NODE_NAME):
            case [node] if NODE.fullmatch(node):
                return node
        raise BadToken("the token is bound to no node; use a pod's projected token")

    async def close(self) -> None:
        await self._session.close()

    async def _review(self, token: str) -> _Status:
        spec = {"token": token, "audiences": [self._settings.audience]}
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}
        own, roots = [await self._read_secret(("kubernetes", key)) for key in ("token", "ca")]
        try:
            async with (
                asyncio.timeout(limits.SERVICE_SECONDS),
                self._session.post(
                    self._settings.api_url.rstrip("/") + _PATH,
                    json=review,
                    headers={"Authorization": f"Bearer {own.decode()}"},
                    ssl=_context(roots),
                    allow_redirects=False,
                ) as response,
            ):
                if response.status >= 300:
                    raise GatekeeperError(f"the API server answered {response.status} to the hub's TokenReview")
                return msgspec.json.decode(await response.read(), type=_Review).status
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise GatekeeperError(f"the API server: {describe(error)}") from None


@lru_cache(maxsize=1)
def _context(roots: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=roots.decode())
    return context
