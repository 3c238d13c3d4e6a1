"""Answering the CNI plugin. Each connection carries one line of JSON each way; cni/daemon.go is the other end."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec

from gatekeeper.core import limits
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.kubernetes.api import Api
from gatekeeper.kubernetes.node.sandboxes import Sandboxes
from gatekeeper.kubernetes.node.unattached import Trouble, UnattachedPodReporter
from gatekeeper.kubernetes.pods import PodObject, why_unguardable


class _Request(msgspec.Struct):
    """What the runtime told the plugin. All of it comes from the kubelet, and none from the pod's spec."""

    format: Literal[1]
    command: Literal["ADD", "DEL", "CHECK"]
    container: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*\Z")]
    netns: str
    interface: str
    namespace: str
    name: str
    uid: str


class PluginServer:
    """Attaches the pods that the plugin names. `has_policy` says whether new ones may start."""

    def __init__(
        self, node: str, api: Api, sandboxes: Sandboxes, reporter: UnattachedPodReporter, has_policy: Callable[[], bool]
    ) -> None:
        self._node = node
        self._api = api
        self._sandboxes = sandboxes
        self._reporter = reporter
        self._has_policy = has_policy

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            try:
                line = await asyncio.wait_for(reader.readline(), limits.CALL_SECONDS)
                await self._handle(msgspec.json.decode(line, type=_Request))
                answer: dict[str, object] = {"done": True}
            except (GatekeeperError, ValueError) as error:
                answer = {"done": False, "cause": str(error)}
            writer.write(msgspec.json.encode(answer) + b"\n")
            await writer.drain()

    async def _handle(self, request: _Request) -> None:
        if request.command == "ADD":
            pod = await self._pod_of(request)
            try:
                await self._attach(pod, request)
            except GatekeeperError as error:
                self._reporter.note(pod, Trouble(str(error), is_running=False))
                raise
            self._reporter.note(pod, None)
        elif request.command == "DEL":
            await self._sandboxes.detach(request.container)
        elif await self._sandboxes.find(request.container) is None:
            raise GatekeeperError("the daemon does not know this pod, so it has no network")

    async def _attach(self, pod: PodObject, request: _Request) -> None:
        if not self._has_policy():
            raise GatekeeperError("the policy is refused, and this node has no older one; see the daemon's Events")
        if cause := why_unguardable(pod):
            raise GatekeeperError(cause)
        await self._sandboxes.attach(pod, request.container, Path(request.netns), request.interface)

    async def _pod_of(self, request: _Request) -> PodObject:
        namespace, name = (quote(text, safe="") for text in (request.namespace, request.name))
        found = await self._api.call("GET", f"/api/v1/namespaces/{namespace}/pods/{name}", reply=PodObject)
        if (found.metadata.uid, found.spec.node_name) != (request.uid, self._node):
            raise GatekeeperError(
                f"the API server's {found.pod} is another pod, or on another node. A static pod cannot be guarded."
            )
        return found
