"""What gatekeeper reads of a pod's object: who it is, which ports take connections, and if it can be guarded."""

from collections.abc import Iterator

from msgspec import Struct, field

from gatekeeper.ipc.messages.launch import Claims
from gatekeeper.kubernetes import guard
from gatekeeper.policy.model import Pod


class _Object(Struct, frozen=True, rename="camel"):
    """A part of a Kubernetes object. Fields that are not declared are ignored."""


class _Port(_Object, frozen=True):
    container_port: int
    name: str = ""
    protocol: str = "TCP"


class _Target(_Object, frozen=True):
    port: int | str
    host: str = ""  # if set, the kubelet calls that and not the pod


class _Handler(_Object, frozen=True):
    """A probe or a lifecycle hook."""

    http_get: _Target | None = None
    tcp_socket: _Target | None = None
    grpc: _Target | None = None


class _Lifecycle(_Object, frozen=True):
    post_start: _Handler = _Handler()
    pre_stop: _Handler = _Handler()


class _Capabilities(_Object, frozen=True):
    add: tuple[str, ...] = ()


class _Security(_Object, frozen=True):
    privileged: bool = False
    capabilities: _Capabilities = _Capabilities()


class _Container(_Object, frozen=True):
    name: str = ""
    security_context: _Security = _Security()
    ports: tuple[_Port, ...] = ()
    liveness_probe: _Handler = _Handler()
    readiness_probe: _Handler = _Handler()
    startup_probe: _Handler = _Handler()
    lifecycle: _Lifecycle = _Lifecycle()

    def inbound(self) -> Iterator[int]:
        yield from (port.container_port for port in self.ports if port.protocol == "TCP")
        hooks = (self.lifecycle.post_start, self.lifecycle.pre_stop)
        for handler in (self.liveness_probe, self.readiness_probe, self.startup_probe, *hooks):
            for target in (handler.http_get, handler.tcp_socket, handler.grpc):
                if target and not target.host and isinstance(target.port, int):  # a name is that of a declared port
                    yield target.port


class _Spec(_Object, frozen=True):
    node_name: str = ""
    service_account_name: str = "default"
    host_network: bool = False
    host_users: bool = True
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    ephemeral_containers: tuple[_Container, ...] = ()

    @property
    def all_containers(self) -> tuple[_Container, ...]:
        return (*self.init_containers, *self.containers, *self.ephemeral_containers)


class _Metadata(_Object, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""
    labels: dict[str, str] = {}


class _Exit(_Object, frozen=True):
    exit_code: int = 0


class _State(_Object, frozen=True):
    terminated: _Exit | None = None


class _ContainerStatus(_Object, frozen=True):
    name: str = ""
    state: _State = _State()


class _Status(_Object, frozen=True):
    phase: str = "Pending"
    address: str = field(default="", name="podIP")
    init_container_statuses: tuple[_ContainerStatus, ...] = ()

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def is_wired(self) -> bool:
        """Whether the CNI plugins have finished with the pod, and it has not ended."""
        return bool(self.address) and self.phase in ("Pending", "Running")


class PodObject(_Object, frozen=True):
    """A pod, as the API server gives it."""

    metadata: _Metadata
    spec: _Spec
    status: _Status = _Status()

    @property
    def pod(self) -> Pod:
        return Pod(self.metadata.namespace, self.metadata.name, self.spec.service_account_name)

    @property
    def has_guard(self) -> bool:
        return [each.name for each in self.spec.init_containers[:1]] == [guard.NAME]

    @property
    def is_held(self) -> bool:
        """Whether its guard keeps its own containers from starting."""
        passed = _ContainerStatus(guard.NAME, _State(_Exit(0)))
        return self.has_guard and passed not in self.status.init_container_statuses


class PodList(_Object, frozen=True):
    """The answer to a listing of pods."""

    items: list[PodObject] | None = None


def claims_of(found: PodObject) -> Claims:
    return Claims(None, found.metadata.labels, pod=found.pod)


def inbound_ports(found: PodObject) -> tuple[int, ...]:
    """The TCP ports that its containers declare, and those that the kubelet calls."""
    return tuple(sorted({port for container in found.spec.all_containers for port in container.inbound()}))


def why_unguardable(found: PodObject) -> str | None:
    bypass = _bypass(found)
    return bypass and f"no gateway holds a pod that has {bypass}"


def _bypass(found: PodObject) -> str | None:
    """What would let the pod get round a gateway. Admission refuses these too, unless it is broken or came later."""
    if found.spec.host_network:
        return "hostNetwork"
    for security in (container.security_context for container in found.spec.all_containers):
        if security.privileged:
            return "a privileged container"
        added = {name.upper().removeprefix("CAP_") for name in security.capabilities.add}
        if found.spec.host_users and (names := added & {"ALL", "NET_ADMIN", "SYS_ADMIN"}):
            return f"the capability {min(names)} without `hostUsers: false`"
    return None
