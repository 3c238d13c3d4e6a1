"""How one sandbox's credentials bear on one host and port."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from gatekeeper.policy import ports, schema, values
from gatekeeper.policy.credentials.own_keys import OwnKeys
from gatekeeper.policy.credentials.placeholders import Placeholders, Places, basic_pair
from gatekeeper.policy.credentials.token_requests import PLACEHOLDER, PLACEHOLDER_LENGTH, REGISTRY_PATH
from gatekeeper.policy.model import Headers, Request, Verdict, refusal
from gatekeeper.policy.names import join_authority
from gatekeeper.policy.path_keys import KeyPaths
from gatekeeper.policy.patterns.globs import filled
from gatekeeper.policy.patterns.hosts import HostIndex


def repositories_for(credential: schema.Credential, labels: Mapping[str, str]) -> tuple[str, ...] | None:
    """The repositories that a GitHub App's token is narrowed to for a sandbox. Raises ValueError."""
    return credential.repositories and tuple(
        values.repository(filled(name, labels)) for name in credential.repositories
    )


class Binding:
    """Which of a sandbox's credentials may go to one host and port.

    `bound` are the credentials that list the host; `named`, those that the sandbox's rules for it name.
    `token_hosts` are its token service's, if a preset gives those for this registry and no other.
    """

    def __init__(
        self,
        host: str,
        port: int,
        credentials: Mapping[str, schema.Credential],
        bound: set[str],
        named: set[str],
        placeholders: Placeholders,
        labels: Mapping[str, str],
        token_hosts: Sequence[str],
    ) -> None:
        self._host = host
        self._port = port
        self._credentials = credentials
        self.bound = frozenset(bound & credentials.keys())
        self._token_hosts = HostIndex([(token_hosts, True)])
        issuing = (host for spec in credentials.values() for host in spec.hosts) if token_hosts else ()
        self._is_paired = any(any(self._token_hosts.meeting(each)) for each in issuing)
        self._brokered = {
            name: credentials[name] for name in self.bound & named if credentials[name].type != "postgres"
        }
        self._unfit = {}
        for name, spec in self._brokered.items():
            try:
                repositories_for(spec, labels)
            except ValueError as error:
                self._unfit[name] = str(error)
        # The server may have been sent these, so any of its responses could hold one.
        self.scrubbed = tuple(
            name for name, spec in self._brokered.items() if ports.covers(spec.ports, port) and name not in self._unfit
        )
        self._placeholders = placeholders
        self._foreign = placeholders.foreign_to(bound)
        self.in_paths = sorted(name for name, spec in self._brokered.items() if spec.type == "path")
        self._substituted = {
            name: Places(spec, placeholders.of_credential[name])
            for name, spec in self._brokered.items()
            if spec.type == "substitute"
        }

    def refusal(self, name: str) -> Verdict | None:
        """Why a credential must not be used here, whatever a rule says."""
        if name not in self._credentials:
            return refusal(f"credential '{name}' is not for this sandbox's user and labels")
        if name in self._unfit:
            return refusal(f"credential '{name}' failed: {self._unfit[name]}", "Start the sandbox with that --label.")
        if name not in self.bound or not ports.covers(self._credentials[name].ports, self._port):
            return refusal(
                f"credential '{name}' is not bound to {join_authority(self._host, self._port)}",
                "A credential goes only to its own `hosts` and `ports`.",
                "critical",
            )
        return None

    def takes_tokens_of(self, service: str) -> frozenset[str]:
        """The credentials whose tokens from a token service's host may come here. No server can add to them."""
        return frozenset(self._credentials) if any(self._token_hosts.find(service)) else self.bound

    def removes_own_keys(self, credential: str | None) -> bool:
        """Whether the server cannot have been sent the sandbox's own key in place of a credential, or of none."""
        return credential in self._brokered if credential else bool(self._brokered)

    def stray_placeholder(self, request: Request) -> Verdict | None:
        """The refusal of a request that carries another host's placeholder. A real key would have been given away."""
        if not self._foreign:
            return None
        name = self._placeholders.owner_of_any(self._foreign, [value for _, value in request.headers])
        if name is None:
            return None
        reason = f"a header carries the placeholder of credential '{name}', which is not bound to {self._host}"
        return Verdict("deny", reason, (), name, "critical", "Send a credential only to its own hosts.")

    def own_key_in_path(self, request: Request) -> Verdict | None:
        """The refusal of a request with another key in its path, which cannot be removed as a header can."""
        return self._key_paths.refusal(request.path, [self._placeholders.of_credential[name] for name in self.in_paths])

    def scrubs(self, request: Request) -> bool:
        """Whether the broker must send a request even if it gets no credential, for what its response may hold.

        That is a secret, an issued token, or the challenge with which a registry names its token service.
        The broker also records why a registry that no credential lists did not get a token.
        """
        if request.scheme != "https" or not self._credentials:
            return False
        if self._brokered:
            return True
        if request.target.startswith("/v2/") and REGISTRY_PATH.match(request.path):
            return bool(self.bound) or self._is_paired or _carries_issued_token(request.headers)
        return bool(self.bound) and _carries_issued_token(request.headers)

    def without_own_keys(self, request: Request, credential: str | None) -> Request:
        """The broker puts back an issued token that belongs here."""
        if not self._brokered:
            if not self.scrubs(request):
                return request
            return replace(request, headers=[field for field in request.headers if not _has_issued_token(field[1])])
        return self._own_keys.removed_from(request, self._substituted.get(credential or ""))

    @cached_property
    def _own_keys(self) -> OwnKeys:
        return OwnKeys(self._brokered.values())

    @cached_property
    def _key_paths(self) -> KeyPaths:
        return KeyPaths(path for name in self.in_paths for path in self._brokered[name].paths)


def _carries_issued_token(headers: Headers) -> bool:
    for _, value in headers:  # noqa: SIM110 (a generator takes twice as long, and most requests come here)
        if len(value) >= PLACEHOLDER_LENGTH and _has_issued_token(value):
            return True
    return False


def _has_issued_token(value: bytes) -> bool:
    return PLACEHOLDER.search(basic_pair(value) or value) is not None
