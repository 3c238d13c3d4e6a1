"""What was found for one preset, and the uses of the preset that it calls for."""

import ipaddress
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from gatekeeper.config import schema
from gatekeeper.policy.names import canonical_host, is_address, join_authority

_PORTS = {"http": 80, "https": 443}
# Some services put the token in the path. A long run with a digit or a capital in it, or a UUID, may be one.
_TOKEN = re.compile(r"(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{15}|[0-9a-fA-F]{4}-[0-9a-fA-F]{12}|(?:^|/)[^/]{40}|[:=]")


class Location(NamedTuple):
    """A URL without its user, password, query and fragment."""

    scheme: str
    host: str
    port: int
    path: str
    had_login: bool

    @staticmethod
    def of(url: str) -> "Location":
        """Raises ValueError, which never quotes the URL."""
        try:
            parts = urlsplit(url.strip())
            host, port = canonical_host((parts.hostname or "").encode("idna").decode()), parts.port
        except ValueError:
            raise ValueError("is not a URL with a valid host and port") from None
        if parts.scheme not in _PORTS:
            raise ValueError("is not an http or https URL")
        # With a slash in a password, what looks like the host is the user's name or part of the secret.
        if port == 0 or re.search(r"(?<!/)@|@[^/]*\.", parts.path) or "@" in parts.query + parts.fragment:
            raise ValueError("is not a URL with a valid host and port")
        return Location(parts.scheme, host, port or _PORTS[parts.scheme], parts.path, "@" in parts.netloc)

    @property
    def url(self) -> str:
        port = None if self.port == _PORTS[self.scheme] else self.port
        return f"{self.scheme}://{join_authority(self.host, port)}{self.path}"

    @property
    def may_hold_token(self) -> bool:
        return _TOKEN.search(self.path) is not None


@dataclass
class Findings:
    """`variables` point a sandbox's clients at the same places. No field holds a secret, but for a location's path."""

    places: dict[str, list[Location]] = field(default_factory=dict)  # by the preset's parameter
    origins: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def uses(self, preset: str) -> list[schema.Preset]:
        """One for each set of ports, so that no host gets another's."""
        ports: dict[str, set[int]] = {}
        for place in self.places.get("hosts", ()):
            ports.setdefault(place.host, set()).add(place.port)
        groups: dict[tuple[int, ...], list[str]] = {}
        for host, own in ports.items():
            groups.setdefault(tuple(sorted(own)), []).append(host)
        others = {name: places for name, places in self.places.items() if name != "hosts"}
        uses = []
        for shared, hosts in groups.items():
            # The other parameters take port 443, and those under `ports`.
            more = {place.port for places in others.values() for place in places} - {443}
            names = {"hosts": tuple(hosts)}
            names |= {name: tuple(dict.fromkeys(place.host for place in places)) for name, places in others.items()}
            private = tuple(dict.fromkeys(host for listed in names.values() for host in listed if _is_private(host)))
            parameters = names | {"ports": tuple(map(str, sorted({*shared, *more})))}
            uses.append(schema.Preset(preset, parameters, private=private))
            others = {}
        return uses


def _is_private(host: str) -> bool:
    return is_address(host) and not ipaddress.ip_address(host).is_global
