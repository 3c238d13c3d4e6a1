"""The configuration, version 1.

A function in an `Annotated` type turns the file's text into the canonical value. A `#:` comment, after a key or above
it, is that key's description in the manual: run `make docs` after a change.
"""

import base64
import hashlib
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, field
from msgspec.structs import force_setattr

from gatekeeper.core import limits
from gatekeeper.policy import logins, marks, rule_values, values
from gatekeeper.policy.addresses import DEFAULT_POOL
from gatekeeper.policy.cluster_schema import Cluster, KubeContext
from gatekeeper.policy.export_schema import Export
from gatekeeper.policy.model import Decision, Severity
from gatekeeper.policy.names import is_loopback, split_authority
from gatekeeper.policy.package_schema import Packages
from gatekeeper.policy.path_keys import key_path
from gatekeeper.policy.patterns.hosts import canonical_pattern, canonical_range
from gatekeeper.policy.sandbox_schema import Sandbox
from gatekeeper.policy.section import Section

Name = Annotated[str, values.identifier]
Text = Annotated[str, values.plain_text]
Prose = Annotated[str, values.prose]
Duration = Annotated[float, values.duration]
Count = Annotated[int, Meta(ge=0, le=2**31)]
Ranges = tuple[Annotated[str, canonical_range], ...]
Hosts = Annotated[tuple[Annotated[str, canonical_pattern], ...], Meta(min_length=1)]
Ports = Annotated[tuple[Annotated[int | str, values.port_range], ...], Meta(min_length=1)]  # see policy/ports.py
Methods = Annotated[tuple[Annotated[str, values.method], ...], Meta(min_length=1)]
Url = Annotated[str, values.service_url]
Slug = Annotated[str, values.slug]
LocalSource = Annotated[str, values.local_source]
Approvers = Annotated[tuple[Name, ...], Meta(min_length=1)]
Mode = Literal["enforce", "observe"]
CredentialType = Literal[
    "bearer",
    "header",
    "basic",
    "query",
    "path",
    "substitute",
    "oauth2",
    "github_app",
    "aws_sigv4",
    "client_certificate",
    "kubeconfig",
    "postgres",
]
Labels = dict[Name, Text]
Marks = tuple[Annotated[str, marks.name], ...]
Users = Annotated[tuple[Annotated[str, values.user], ...], Meta(min_length=1)]
_HTTPS = (443,)
_Size = Annotated[int, values.size, Meta(ge=limits.KIB, le=2**60)]
_Times = Annotated[int, Meta(ge=1, le=2**31)]
_BodySize = Annotated[int, values.size, Meta(le=limits.SPOOLED_BYTES)]

# What clients and SDKs change between two tries of the same call.
RETRY_HEADERS = (
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "baggage",
    "date",
    "idempotency-key",
    "kubectl-session",
    "mcp-session-id",
    "sec-websocket-key",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "x-amz-date",
    "x-amzn-trace-id",
    "x-codex-turn-metadata",
    "x-request-id",
    "x-stainless-retry-count",
)


type SourceKey = tuple[str | int, ...]

PROXY_PASSWORD: SourceKey = ("upstream", "proxy", "password")
HUB_TOKEN: SourceKey = ("hub", "token")
HUB_SECRET = ("secret",)
VAULT_TOKEN: SourceKey = ("vault", "token")
VAULT_SECRET_ID: SourceKey = ("vault", "approle", "secret_id")


class Source(NamedTuple):
    """Where a secret is kept. `cache` is for `exec:` and `vault:`, and `timeout` for `exec:`."""

    text: str
    cache: float = 300.0
    timeout: float = 10.0
    is_kubeconfig: bool = False

    @property
    def kind(self) -> str:
        return self.text.partition(":")[0]


class Proxy(Section, frozen=True):
    """A corporate proxy, through which connections to servers go."""

    url: Annotated[str, values.proxy_url]  #: `http://HOST[:PORT]`; the port defaults to 80
    username: Text | None = None  #: For Basic authentication, with `password`
    password: LocalSource | None = None  #: Where the password is kept
    bypass: tuple[Annotated[str, canonical_pattern], ...] = ()  #: Hosts that are reached directly
    lookup: Literal["local", "proxy"] = "local"  #: Who resolves names

    def basic_token(self, password: bytes) -> bytes:
        return base64.b64encode(f"{self.username}:".encode() + password)


class Upstream(Section, frozen=True):
    """How servers are found, trusted and reached."""

    nameservers: tuple[Annotated[str, values.nameserver], ...] = ()  #: By default `/etc/hosts` and `resolv.conf`
    ca_files: tuple[str, ...] = ()  #: Files of PEM roots to trust besides the system's
    private: Ranges = ()  #: Special addresses that allowed hosts may have
    metadata: Ranges = ()  #: More addresses to treat as cloud metadata
    proxy: Proxy | None = None  #: A corporate proxy


class Dns(Section, frozen=True):
    """The made-up addresses, and the caps on the part of a name that a wildcard covers."""

    pool: Annotated[str, values.pool] = DEFAULT_POOL  #: IPv4, /24 or wider. Move it if a tool refuses it.
    max_length: Count = 96  #: Characters in that part
    max_bits: Count = 384  #: Its Shannon entropy per character, times its length
    max_bits_per_character: Annotated[float, Meta(gt=0, le=8)] | None = None  #: Its entropy per character
    budget_bits: Count = 16384  #: Each sandbox's budget for new names
    refill_bits_per_hour: Count = 8192  #: How fast the budget refills


class Approvals(Section, frozen=True):
    """How long approvals last, and what a retry may change."""

    request_ttl: Duration = 3600.0  #: How long a request waits for a decision, and a denial stands
    grant_ttl: Duration = 900.0  #: How long an approval can be used
    max_body: _BodySize = 8 * limits.MIB  #: A larger request cannot be approved, and is refused
    #: Headers that may differ on a retry
    ignore_headers: tuple[Annotated[str, values.header_name], ...] = RETRY_HEADERS
    hold: Duration | None = None  #: For `default: ask`, and for every ask that has no `hold`
    allow_for: Duration | None = None  #: For `default: ask` alone
    max_announced: Annotated[int, Meta(ge=1, le=limits.PENDING_APPROVALS)] = 10  #: A sandbox's pending requests in chat
    keep: Duration = 30 * 86400.0  #: How long an approval stays in the database after it expires


class Person(Section, frozen=True):
    """The ways in which an approver is known. No two people may share a `chat`, `user` or `sso`."""

    chat: tuple[Text, ...] = ()  #: Their Slack member id, or the `approver` in a webhook's callback
    user: Text | None = None  #: Their local account, for the `approvals` commands
    principal: Text | None = None  #: The `--principal` of their own sandboxes, for `self_approval`
    password: LocalSource | None = None  #: For `page: password`; at least 16 characters
    sso: Text | None = None  #: For `page: sso`: the header's value, in any case


class Channel(Section, frozen=True):
    """A destination for approvals and alerts."""

    #: The service
    type: Literal[
        "slack", "webhook", "slack_webhook", "mattermost", "teams", "discord", "google_chat", "pagerduty", "syslog"
    ]
    name: Slug | None = None  #: Unique, of letters, digits and `_ . -`; by default the type
    #: A source with an https URL, or an http one on loopback. `webhook` and `pagerduty` also take the URL itself.
    url: Annotated[str, values.url_or_source] | None = None
    secret: LocalSource | None = None  #: `webhook` needs it: `whsec_` and at least 16 bytes in base64
    token: LocalSource | None = None  #: `slack` needs it: the bot token
    channel: Text | None = None  #: `slack` needs it: the channel's id or name
    signing_secret: LocalSource | None = None  #: For `slack`: take clicks by callback. Needs `web`.
    app_token: LocalSource | None = None  #: For `slack`: take clicks by Socket Mode. With neither, no buttons.
    api_url: Url | None = None  #: For `slack`: replaces the address of its Web API
    routing_key: LocalSource | None = None  #: `pagerduty` needs it: the integration's key
    #: For `syslog`: a path, or `tls://`, `tcp://` or `udp://` and `HOST[:PORT]`; by default `/dev/log`
    address: Annotated[str, values.syslog_address] | None = None
    client_certificate: LocalSource | None = None  #: For `syslog` over `tls://`: a PEM chain and its unencrypted key
    approvals: bool | None = None  #: `false` keeps approvals away. `pagerduty` and `syslog` get none.
    severities: tuple[Severity, ...] | None = None  #: The alerts that it gets; `[]` for none
    labels: Labels = field(default_factory=dict)  #: Only sandboxes with these labels
    users: Users | None = None  #: Only sandboxes of these users

    @property
    def is_for_people(self) -> bool:
        return self.type not in ("webhook", "pagerduty", "syslog")

    @property
    def takes_approvals(self) -> bool:
        return self.type not in ("pagerduty", "syslog") and self.approvals is not False

    @property
    def has_buttons(self) -> bool:
        return bool(self.signing_secret or self.app_token)

    @property
    def alerted(self) -> tuple[Severity, ...]:
        usual: tuple[Severity, ...] = ("critical",) if self.type == "pagerduty" else ("critical", "high")
        return usual if self.severities is None else self.severities

    @property
    def syslog_address(self) -> str:
        return (self.address or "/dev/log") if self.type == "syslog" else ""

    @property
    def title(self) -> str:
        return self.name or self.type

    @property
    def identity(self) -> str:
        """The same in two daemons only if a message queued by one may be sent by the other."""
        where = repr((self.type, self.url, self.token, self.channel, self.api_url, self.routing_key, self.address))
        return f"{self.title}:{hashlib.sha256(where.encode()).hexdigest()[:16]}"

    def sources(self) -> dict[str, Source]:
        keys = "url", "secret", "token", "signing_secret", "app_token", "routing_key", "client_certificate"
        written = {key: getattr(self, key) for key in keys}
        return {key: Source(text) for key, text in written.items() if text and not text.startswith("http")}


class Web(Section, frozen=True):
    """The listener for callbacks and the approval page."""

    listen: Annotated[str, values.listen]  #: Only one daemon can hold it
    #: Where approvers reach the page: https, or http on loopback. A page that listens beyond loopback needs it.
    #: `{node}` stands for the host's name. If it has a path, the proxy in front must strip that.
    url: Annotated[str, values.public_url] | None = None
    tls: LocalSource | None = None  #: A PEM chain and its unencrypted key. Without it, plain HTTP.
    page: Literal["off", "password", "sso"] = "off"  #: Whether there is a page, and how people sign in
    sso_header: Annotated[str, values.header_name] | None = None  #: `sso` needs it: the header that names the person
    sso_proxies: Ranges = ()  #: `sso` needs it: the only peers whose header is believed
    #: What the proxy must send in `Gatekeeper-Proxy-Secret`; at least 16 characters. Needed if `sso_proxies` includes
    #: loopback.
    sso_secret: LocalSource | None = None

    @property
    def address(self) -> tuple[str, int]:
        host, port = split_authority(self.listen)
        return host, port or 0

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.address[0])

    def base_url(self, node: str) -> str:
        return (self.url or f"http{'s' if self.tls else ''}://{self.listen}").replace("{node}", node)


class Hub(Section, frozen=True):
    """The hub, whose channels and page serve this host."""

    url: Annotated[str, values.hub_url]  #: Its web listener: https, or http on loopback. Each address is a replica.
    token: LocalSource  #: Where this host's token is kept


class Kubernetes(Section, frozen=True):
    """The cluster whose daemons prove themselves to a hub with their service account's token."""

    service_account: Text  #: The only one that is accepted, as `NAMESPACE/NAME`
    api_url: Url  #: The API server
    token: LocalSource  #: The hub's own token, which may create TokenReviews
    ca: LocalSource  #: The API server's CA, in PEM
    audience: Text = "gatekeeper-hub"  #: What a daemon's token must be made for


class AppRole(Section, frozen=True):
    """A login to Vault by AppRole."""

    role_id: Text  #: The role's id
    secret_id: LocalSource  #: Where its secret id is kept
    mount: Name = "approle"  #: The auth method's mount


class Vault(Section, frozen=True):
    """The server behind `vault:` sources."""

    address: Url  #: Its URL
    namespace: Name | None = None  #: Sent as `X-Vault-Namespace`
    token: LocalSource | None = None  #: Give this or `approle`
    approle: AppRole | None = None  #: Log in, in place of a token


class Credential(Section, frozen=True):
    """A secret that the broker adds to requests: where it comes from, where it may go, and how it is sent."""

    source: Annotated[str, values.source] = field(name="from")  #: Where the secret is kept
    hosts: Hosts  #: It goes nowhere else, whatever a rule says
    ports: Ports = _HTTPS  #: Nor to any other port. For `postgres` the default is 5432.
    #: How it is sent
    type: CredentialType = "bearer"
    cache: Duration | None = None  #: How long a result of `exec:` or `vault:` is used; by default `5m`
    timeout: Duration | None = None  #: How long an `exec:` command may take: by default `10s`, at most `2m`
    header: Annotated[str, values.credential_header] | None = None  #: For `header` and `substitute`: its header
    headers: tuple[Annotated[str, values.credential_header], ...] = ()  #: For `substitute`: more headers
    prefix: Text | None = None  #: What goes before the secret in that header
    #: For `postgres`, the role. For `basic`, the user; without it, the secret is `user:password`, or a user alone.
    username: Text | None = None
    parameter: Annotated[str, values.parameter] | None = None  #: For `query`: its parameter
    paths: tuple[Annotated[str, key_path], ...] = ()  #: For `path`: how they start, as in `/bot<key>`
    #: For `oauth2`: whether `from` is the client's secret (the default), a refresh token or a key file
    grant: Literal["client_credentials", "refresh_token", "google_service_account"] | None = None
    token_url: Url | None = None  #: For `oauth2`: the token endpoint; for a service account, by default Google's
    client_id: Text | None = None  #: For `oauth2`
    client_secret: Annotated[str, values.source] | None = None  #: With a refresh token, if the client has one
    subject: Text | None = None  #: With a service account: the user to act as, by domain-wide delegation
    client_auth: Literal["basic", "body"] | None = None  #: For `oauth2`; by default `basic`
    scopes: tuple[Text, ...] = ()  #: For `oauth2`
    token_parameters: dict[Name, Text] = field(default_factory=dict)  #: For `oauth2`: more to send
    api_url: Url | None = None  #: For `github_app`; by default GitHub's own
    app_id: Slug | None = None  #: For `github_app`: its id or client id; `from` is its private key
    installation_id: Annotated[int, Meta(ge=1, le=2**62)] | None = None  #: For `github_app`
    #: For `github_app`; by default all of the installation's
    repositories: Annotated[tuple[Annotated[str, values.repository], ...], Meta(min_length=1)] | None = None
    permissions: dict[Slug, Literal["read", "write", "admin"]] | None = None  #: For `github_app`; likewise
    access_key_id: Annotated[str, values.word_or_source] | None = None  #: For `aws_sigv4`: the id, or its source
    session_token: Annotated[str, values.source] | None = None  #: For `aws_sigv4`, with temporary keys
    region: Slug | None = None  #: For `aws_sigv4`; by default that in the client's signature
    service: Slug | None = None  #: Likewise. With both, a client need not sign at all.
    certificate: Annotated[str, values.source] | None = None  #: For `client_certificate`: its chain, if not in `from`
    ca: Annotated[str, values.source] | None = None  #: For `client_certificate`: the only roots for its servers
    env: Annotated[str, values.variable] | None = None  #: The sandbox's variable for the placeholder
    placeholder: Text | None = None  #: At least 8 characters; by default `gk-placeholder-NAME`
    keep_cookies: tuple[Text, ...] = ()  #: Cookies that still reach its hosts. `*` is a wildcard.
    strip_headers: tuple[Annotated[str, values.strippable_header], ...] = ()  #: More headers to remove
    strip_parameters: tuple[Annotated[str, values.parameter], ...] = ()  #: More query parameters to remove
    labels: Labels = field(default_factory=dict)  #: Only sandboxes with these get it, or its placeholder
    users: Users | None = None  #: Likewise, by who launched them
    kubeconfig: KubeContext | None = None  # from the `kubernetes` preset

    INTERNAL = frozenset({"kubeconfig"})

    def __post_init__(self) -> None:
        if self.type == "postgres" and self.ports is _HTTPS:
            force_setattr(self, "ports", logins.PORTS)

    @property
    def token_endpoint(self) -> str | None:
        if self.type == "github_app":
            api = (self.api_url or "https://api.github.com").rstrip("/")
            return f"{api}/app/installations/{self.installation_id}/access_tokens"
        is_for_google = self.grant == "google_service_account"
        return self.token_url or ("https://oauth2.googleapis.com/token" if is_for_google else None)

    def sources(self) -> dict[str, Source]:
        if self.kubeconfig:
            return {"from": Source(self.source, timeout=limits.KUBE_PLUGIN_SECONDS + 5, is_kubeconfig=True)}
        written = {"from": self.source, "access_key_id": self.access_key_id, "session_token": self.session_token}
        written |= {"certificate": self.certificate, "ca": self.ca}
        written["client_secret"] = self.client_secret
        options = {name: value for name in ("cache", "timeout") if (value := getattr(self, name))}
        return {key: Source(text, **options) for key, text in written.items() if text and ":" in text}


class Git(Section, frozen=True):
    """The repositories and refs that a rule covers."""

    #: As for paths: `acme/*`
    repos: Annotated[tuple[Annotated[str, rule_values.repository_glob], ...], Meta(min_length=1)]
    fetch: bool = False  #: Covers clone, fetch and `ls-remote`
    #: Branches, or whole refs if they start with `refs/`. `*` crosses slashes. Covers creating, moving and deleting.
    push: Annotated[tuple[Annotated[str, rule_values.ref_glob], ...], Meta(min_length=1)] | None = None
    options: tuple[Text, ...] = ()  #: The push options that an allow lets through; some make a forge merge


class PullRequests(Section, frozen=True):
    """The pull requests that a rule covers, on GitHub or GitLab."""

    #: As `git.repos`
    repos: Annotated[tuple[Annotated[str, rule_values.repository_glob], ...], Meta(min_length=1)]
    #: The branches that they come from, in the same repository. `*` crosses slashes.
    branches: Annotated[tuple[Annotated[str, rule_values.ref_glob], ...], Meta(min_length=1)]


class Budget(Section, frozen=True):
    """What may be sent, and spent on models, under a rule."""

    requests: Annotated[str, rule_values.request_quota] | None = None  #: Such as `100/m`
    bytes: Annotated[str, rule_values.byte_quota] | None = None  #: Such as `10M/h`
    tokens: Annotated[str, rule_values.token_quota] | None = None  #: A model's input and output, such as `2M/d`
    usd: Annotated[str, rule_values.money_quota] | None = None  #: What they cost in US dollars, such as `20/d`
    per: Annotated[str, rule_values.sharer] = "sandbox"  #: Who has one: each `sandbox`, `principal` or `label:NAME`
    preset: str | None = None  # whose rules have its tokens and money between them

    INTERNAL = frozenset({"preset"})


class Price(Section, frozen=True):
    """What a model costs, in US dollars for a million tokens."""

    input: Annotated[str, rule_values.money]  #: For input
    output: Annotated[str, rule_values.money]  #: For output, reasoning included
    cache_read: Annotated[str, rule_values.money] | None = None  #: For cached input; by default as `input`
    cache_write: Annotated[str, rule_values.money] | None = None  #: For input that is written to a cache; likewise


class Rule(Section, frozen=True):
    """Which crossings a rule matches, and what happens to them."""

    name: Name  #: Unique, and not `default`. Shown in records and refusals.
    hosts: Hosts  #: Where the rule applies
    ports: Ports | None = None  #: By default 80 and 443, but more for an ask or a deny. Only a deny covers 53.
    #: `http` takes HTTP and TLS; `tcp` is raw TCP; `postgres` logs in for the client, by default on port 5432
    protocol: Literal["http", "tcp", "postgres"] = "http"
    methods: Methods | None = None  #: Only these HTTP methods
    #: Only these paths
    paths: Annotated[tuple[Annotated[str, rule_values.path_glob], ...], Meta(min_length=1)] | None = None
    git: Git | None = None  #: Only these repositories and refs
    when: Annotated[str, values.condition] | None = None  #: Only if this is true
    action: Decision = "allow"  #: What happens to a crossing that matches
    credential: Name | None = None  #: The credential to add
    marks: Marks = ()  #: Put on the sandbox for good, before anything of the reply reaches it
    severity: Severity | None = None  #: For a deny; by default `high`
    tls: Literal["terminate", "passthrough"] | None = None  #: `passthrough` checks only the server's name
    allow_body: bool = False  #: Let a GET or HEAD have a body
    websocket: bool = False  #: Allow a WebSocket
    http2: bool = False  #: Prefer HTTP/2 where TLS is terminated
    connect_to: Annotated[str, values.connect_to] | None = None  #: Connect here, or to `localhost`; no look-up
    connect_timeout: Duration | None = None  #: For reaching the server: by default `10s`, at most `2m`
    #: How long a server or a tunnel may be silent; by default `1h`, and without limit for PostgreSQL
    idle_timeout: Duration | None = None
    private: Ranges = ()  #: As `upstream.private`, for this rule only
    budget: Budget | None = None  #: What may be sent, and spent on models
    expires: Annotated[str, rule_values.expiry] | None = None  #: When the rule stops applying
    mode: Mode | None = None  #: By default the top level's
    description: Prose | None = None  #: Tells an approver why the rule asks
    hold: Duration | None = None  #: For an ask: how long the client is kept waiting for a decision, up to `1h`
    allow_for: Duration | None = None  #: For an ask: the longest for which an approver may allow the host
    approvers: Approvers | None = None  #: For an ask: replaces the top level's
    self_approval: bool | None = None  #: Likewise
    labels: Labels = field(default_factory=dict)  #: Only sandboxes with all of these labels
    users: Users | None = None  #: Only sandboxes that one of these users launched
    pull_requests: PullRequests | None = None  #: For an allow with a credential: only calls about these
    packages: Packages | None = None  #: For a package registry: which packages, and how old
    secrets: tuple[tuple[str, int | str, str], ...] = ()  # from --secret: a host pattern, ports, and their credential
    no_secret: str | None = None  # from a preset: why --secret must not give the rule a credential
    token_hosts: tuple[str, ...] = ()  # from a preset: the token service of this rule's registry
    cluster: Cluster | None = None  # from the `kubernetes` preset: a context for the sandbox's kubeconfig
    role: str | None = None  # from its credential for PostgreSQL: the only one whose logins it matches

    INTERNAL = frozenset({"secrets", "no_secret", "token_hosts", "cluster", "role"})


class Preset(Section, frozen=True):
    """One use of a preset."""

    use: Text  #: A preset's name, or the path of your own
    parameters: dict[Name, tuple[Text, ...]] = field(default_factory=dict, name="with")  #: Its parameters
    name: Name | None = None  #: The prefix of its rules' names; by default `github`, then `github-2`
    credential: Name | None = None  #: Added by the rules that need it, and never for `download_hosts`
    private: Ranges = ()  #: Set on each rule but a deny
    marks: Marks = ()  #: Likewise
    budget: Budget | None = None  #: Likewise. The rules share `tokens` and `usd`, and each has the rest to itself.
    expires: Annotated[str, rule_values.expiry] | None = None  #: Set on each rule
    mode: Mode | None = None  #: Likewise
    labels: Labels = field(default_factory=dict)  #: Likewise
    users: Users | None = None  #: Likewise


class Records(Section, frozen=True):
    """When the record files are rotated, and how long the rotated ones are kept."""

    rotate_size: _Size = 256 * limits.MIB  #: Rotate once the audit file is this large
    rotate_after: Duration | None = None  #: Or this old
    keep: Duration | None = None  #: Delete a rotated file this long after its last record
    keep_size: _Size | None = None  #: Delete the oldest while `archive/` is larger
    compress: bool = True  #: [Compress](records.md#rotation) each rotated file


class Cut(Section, frozen=True):
    """After how many violations a sandbox is cut off."""

    critical: _Times | None = None  #: Critical ones
    high: _Times | None = None  #: High or critical ones
    low: _Times | None = None  #: Any


class Limits(Section, frozen=True):
    """What each sandbox may use of the daemon, so that none can starve the others."""

    connections: Annotated[int, Meta(ge=1, le=16384)] = limits.CONNECTIONS  #: A further one is reset
    #: Bytes that wait in a process for slow readers, not counting the kernel's buffers
    buffered: Annotated[int, values.size, Meta(ge=limits.MIB, le=2**40)] = 256 * limits.MIB
    queries_per_second: _Times = 50_000  #: Further DNS queries wait
    crossings_per_second: _Times = 20_000  #: Further requests and tunnels wait, which bounds the records


class Launchers(Section, frozen=True):
    """A group of users who may start sandboxes on a `serve` that runs as root."""

    group: Text  #: Its name or number
    labels: dict[Name, tuple[Text, ...]] = field(default_factory=dict)  #: What they may claim; `*` is any text
    fixed_labels: Labels = field(default_factory=dict)  #: Set on each sandbox. Use for what a deny depends on.
    principals: tuple[Text, ...] = ()  #: What they may give as `--principal` besides their own name, with `*`
    marks: Marks = ()  #: What they may give as `--mark`
    max_sandboxes: _Times = 256  #: For each user


class Daemon(Section, frozen=True):
    """How `serve` runs. A private daemon uses only `ca`."""

    #: How many, each with its own broker; by default half the cores, at most 4
    proxies: Annotated[int, Meta(ge=1, le=64)] | None = None
    drain: Duration = 10.0  #: How long requests and tunnels may go on after SIGTERM
    metrics: Annotated[str, values.listen] | None = None  #: Where `/metrics` and `/healthz` are served
    ca: tuple[Annotated[str, values.stored_source], ...] = ()  #: Your own CAs; new sandboxes get the first


class Config(Section, frozen=True):
    """A whole configuration. Once loaded, `presets` have become rules and `include` lists all else that was read."""

    version: Literal[1] = 1  #: The file's format
    default: Literal["deny", "ask"] = "deny"  #: What a name that no rule lists gets
    mode: Mode = "enforce"  #: Whether refusals are made, or only recorded
    include: tuple[str, ...] = ()  #: More files, or folders of them
    presets: tuple[Preset, ...] = ()  #: Ready-made rules
    max_parsed_body: _BodySize = 4 * limits.MIB  #: The largest body that a rule can read
    upstream: Upstream = Upstream()  #: How servers are reached
    dns: Dns = Dns()  #: Made-up addresses, and caps on names
    sandbox: Sandbox = Sandbox()  #: Defaults for `run`
    approvals: Approvals = Approvals()  #: How long approvals last
    vault: Vault | None = None  #: The server behind `vault:` sources
    credentials: dict[Name, Credential] = field(default_factory=dict)  #: Secrets to broker, by name
    rules: tuple[Rule, ...] = ()  #: What may go out
    prices: dict[Text, Price] = field(default_factory=dict)  #: Models' prices, by name or by a pattern with `*`
    people: dict[Name, Person] = field(default_factory=dict)  #: Approvers, by the name that records use
    approvers: Approvers | None = None  #: Who of `people` decides; by default the daemon's owner
    self_approval: bool = True  #: Whether one may approve for one's own sandbox. `false` needs `approvers`.
    notify: tuple[Channel, ...] = ()  #: Channels for approvals and alerts
    web: Web | None = None  #: The listener for callbacks and the approval page
    hub: Hub | None = None  #: The hub that serves this host
    operators: tuple[Name, ...] = ()  #: Who of the hub's `people` may cut this host's sandboxes off on its page
    records: Records = Records()  #: Rotation
    export: tuple[Export, ...] = ()  #: Log stores that get every record
    cut: Cut = Cut()  #: When a sandbox is cut off
    limits: Limits = Limits()  #: Each sandbox's share of the daemon
    launchers: tuple[Launchers, ...] = ()  #: Who else may use `serve`
    daemon: Daemon = Daemon()  #: How `serve` runs
    secret: LocalSource | None = None  #: Makes the file a hub's: the key that signs tokens, of 32 characters or more
    revoked: tuple[Text, ...] = ()  #: For a hub: the ids of tokens, and the names of hosts, that it refuses
    kubernetes: Kubernetes | None = None  #: For a hub: also accept a service account's tokens

    @property
    def is_hub(self) -> bool:
        return self.secret is not None

    def sources(self) -> dict[SourceKey, Source]:
        """Where each secret comes from, by the key that says so."""
        proxy, vault = self.upstream.proxy, self.vault
        written: dict[SourceKey, str | None] = {
            PROXY_PASSWORD: proxy.password if proxy else None,
            VAULT_TOKEN: vault.token if vault else None,
            VAULT_SECRET_ID: vault.approle.secret_id if vault and vault.approle else None,
            **{("daemon", "ca", index): source for index, source in enumerate(self.daemon.ca)},
            HUB_TOKEN: self.hub.token if self.hub else None,
            HUB_SECRET: self.secret,
            ("kubernetes", "token"): self.kubernetes.token if self.kubernetes else None,
            ("kubernetes", "ca"): self.kubernetes.ca if self.kubernetes else None,
            ("web", "tls"): self.web.tls if self.web else None,
            ("web", "sso_secret"): self.web.sso_secret if self.web else None,
            **{("people", name, "password"): person.password for name, person in self.people.items()},
        }
        found = {key: Source(text) for key, text in written.items() if text}
        for name, spec in self.credentials.items():
            found.update({("credentials", name, key): source for key, source in spec.sources().items()})
        for index, channel in enumerate(self.notify):
            found.update({("notify", index, key): source for key, source in channel.sources().items()})
        for index, destination in enumerate(self.export):
            found.update({("export", index, *key): Source(text) for key, text in destination.sources().items()})
        return found

    @property
    def credential_settings(self) -> tuple[object, ...]:
        """What a broker's secrets depend on. A reload that changes it has them all fetched again."""
        return self.credentials, self.vault, self.upstream

    def credential_services(self) -> list[str]:
        """The URLs that the broker calls on its own behalf."""
        urls = [self.vault and self.vault.address, *(spec.token_endpoint for spec in self.credentials.values())]
        return [url for url in urls if url]
