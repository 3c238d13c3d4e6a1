"""The configuration, version 1. docs/configuration.md describes each key.

A function in an `Annotated` type turns the file's text into the canonical value.
"""

import base64
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gatekeeper import limits
from gatekeeper.config import values
from gatekeeper.policy.model import Decision, Severity
from gatekeeper.policy.patterns import canonical_pattern, canonical_range

Name = Annotated[str, values.identifier]
Text = Annotated[str, values.plain_text]
Duration = Annotated[float, values.duration]
Count = Annotated[int, Meta(ge=0, le=2**31)]
Ranges = tuple[Annotated[str, canonical_range], ...]
Hosts = Annotated[tuple[Annotated[str, canonical_pattern], ...], Meta(min_length=1)]
Ports = Annotated[tuple[Annotated[int, Meta(ge=1, le=65535)], ...], Meta(min_length=1)]
Methods = Annotated[tuple[Annotated[str, values.method], ...], Meta(min_length=1)]
Users = Annotated[tuple[Text, ...], Meta(min_length=1)]

# What clients and SDKs change between two tries of the same call.
RETRY_HEADERS = (
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "baggage",
    "date",
    "idempotency-key",
    "sec-websocket-key",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "x-amz-date",
    "x-amzn-trace-id",
    "x-request-id",
    "x-stainless-retry-count",
)


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Proxy(Section, frozen=True):
    url: Annotated[str, values.proxy_url]
    username: Text | None = None
    password: Annotated[str, values.source] | None = None
    bypass: tuple[Annotated[str, canonical_pattern], ...] = ()
    lookup: Literal["local", "proxy"] = "local"

    def basic_token(self, password: bytes) -> bytes:
        return base64.b64encode(f"{self.username}:".encode() + password)


class Upstream(Section, frozen=True):
    nameservers: tuple[Annotated[str, values.nameserver], ...] = ()
    ca_files: tuple[str, ...] = ()
    private: Ranges = ()
    metadata: Ranges = ()
    proxy: Proxy | None = None


class Dns(Section, frozen=True):
    pool: Annotated[str, values.pool] = "198.18.0.0/15"
    max_length: Count = 96
    max_bits: Count = 384
    max_bits_per_character: Annotated[float, Meta(gt=0, le=8)] | None = None
    budget_bits: Count = 16384
    refill_bits_per_hour: Count = 8192


class Sandbox(Section, frozen=True):
    proxy_port: Annotated[int, values.port_or_off] = 3128


class Approvals(Section, frozen=True):
    request_ttl: Duration = 3600.0
    grant_ttl: Duration = 900.0
    max_body: Annotated[int, values.size, Meta(le=limits.SPOOLED_BYTES)] = 8 * limits.MIB
    ignore_headers: tuple[Annotated[str, values.header_name], ...] = RETRY_HEADERS


class Credential(Section, frozen=True):
    source: Annotated[str, values.source] = field(name="from")
    hosts: Hosts
    ports: Ports = (443,)
    type: Literal["bearer", "header", "basic"] = "bearer"
    header: Annotated[str, values.credential_header] | None = None
    prefix: Text | None = None
    username: Text | None = None
    env: Annotated[str, values.variable] | None = None
    placeholder: Text | None = None
    labels: dict[Name, Text] = field(default_factory=dict)
    users: Users | None = None

    def placeholder_for(self, name: str) -> str:
        return self.placeholder or f"gatekeeper-{name}"


class Rule(Section, frozen=True):
    name: Name
    hosts: Hosts
    ports: Ports | None = None
    protocol: Literal["http", "tcp"] = "http"
    methods: Methods | None = None
    when: Annotated[str, values.condition] | None = None
    action: Decision = "allow"
    credential: Name | None = None
    severity: Severity | None = None
    tls: Literal["terminate"] | None = None
    websocket: bool = False
    http2: bool = False
    connect_to: Annotated[str, values.connect_to] | None = None
    connect_timeout: Duration | None = None
    idle_timeout: Duration | None = None
    private: Ranges = ()
    labels: dict[Name, Text] = field(default_factory=dict)
    users: Users | None = None


class Config(Section, frozen=True):
    version: Literal[1] = 1
    default: Literal["deny", "ask"] = "deny"
    upstream: Upstream = Upstream()
    dns: Dns = Dns()
    sandbox: Sandbox = Sandbox()
    approvals: Approvals = Approvals()
    credentials: dict[Name, Credential] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()

    def sources(self) -> dict[tuple[str, ...], str]:
        """Where each secret comes from, by the key that says so."""
        found: dict[tuple[str, ...], str] = {
            ("credentials", name, "from"): spec.source for name, spec in self.credentials.items()
        }
        if self.upstream.proxy and self.upstream.proxy.password:
            found["upstream", "proxy", "password"] = self.upstream.proxy.password
        return found
