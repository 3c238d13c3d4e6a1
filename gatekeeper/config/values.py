"""Single values in the configuration. Each function gives the canonical form or raises ValueError."""

import ipaddress
import re
import shlex
from contextlib import suppress
from urllib.parse import urlsplit

from gatekeeper.policy.globs import LABEL
from gatekeeper.policy.names import LOCALHOST, BadName, is_address, is_loopback, join_authority, split_authority

_IDENTIFIER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:/-]{0,127}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|d)")
_SIZE = re.compile(r"([0-9]{1,12}) ?(?:([KMG])i?)?B?", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SOURCES = {
    "env": ("NAME", _VARIABLE.pattern),
    "file": ("PATH", r".+"),
    "systemd": ("NAME", r"(?!\.+$)[^/:]{1,255}"),
    "exec": ("COMMAND", r"(?s).+"),
    "vault": ("MOUNT/PATH#FIELD", r"[^/#]+(?:/[^/#]+)+#.+"),
}
_FRAMING_HEADERS = frozenset({"connection", "content-length", "host", "te", "transfer-encoding", "upgrade"})


def identifier(text: str) -> str:
    if not _IDENTIFIER.fullmatch(text):
        raise ValueError(f"'{text}' is not a name: use up to 128 letters, digits and _ . : / -")
    return text


def plain_text(text: str) -> str:
    if not 0 < len(text) <= 256 or not text.isprintable():
        raise ValueError("expected 1 to 256 printable characters")
    return text


def variable(text: str) -> str:
    if not _VARIABLE.fullmatch(text):
        raise ValueError(f"'{text}' is not the name of an environment variable")
    return text


def method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z_-]*", text):
        raise ValueError(f"'{text}' is not an HTTP method; write a list such as [GET, HEAD]")
    return text.upper()


def header_name(text: str) -> str:
    if not _TOKEN.fullmatch(text):
        raise ValueError(f"'{text}' is not a header name")
    return text.lower()


def credential_header(text: str) -> str:
    if header_name(text) in _FRAMING_HEADERS:
        raise ValueError(f"'{text}' routes or frames the request, so it cannot carry a credential")
    return text


def strippable_header(text: str) -> str:
    return credential_header(text).lower()


def source(text: str) -> str:
    """The text is never quoted in an error: someone may have pasted the secret itself."""
    kind, _, where = text.partition(":")
    if kind not in _SOURCES:
        forms = ", ".join(f"{kind}:{form}" for kind, (form, _) in _SOURCES.items())
        raise ValueError(f"expected one of {forms}; a secret is never written in this file")
    form, pattern = _SOURCES[kind]
    where = where.strip()
    if not re.fullmatch(pattern, where) or not (kind == "exec" or where.isprintable()):
        raise ValueError(f"expected {kind}:{form}; a secret is never written in this file")
    if kind == "exec":
        lexer = shlex.shlex(where, posix=True, punctuation_chars="|&;<>")
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words = list(lexer)
        except ValueError:
            raise ValueError("the command has a quote that is not closed") from None
        if {"|", "||", "&&", ";", "<", ">"}.intersection(words):
            raise ValueError("the command is not run by a shell; write exec:sh -c '...' for one")
    return f"{kind}:{where}"


def local_source(text: str) -> str:
    if source(text).startswith("vault:"):
        raise ValueError("only a credential can come from Vault")
    return source(text)


def stored_source(text: str) -> str:
    if source(text).startswith(("vault:", "exec:")):
        raise ValueError("expected file:PATH, systemd:NAME or env:NAME")
    return source(text)


def syslog_address(text: str) -> str:
    scheme, _, authority = text.partition("://")
    with suppress(BadName):
        if scheme.lower() in ("udp", "tcp"):
            host, port = split_authority(authority)
            return f"{scheme.lower()}://{join_authority(host, port or 514)}"
    if not text.startswith("/"):
        raise ValueError(f"'{text}' is not a socket such as /dev/log, udp://logs.corp.test or tcp://logs.corp.test:514")
    return text


def word_or_source(text: str) -> str:
    return source(text) if ":" in text else slug(text)


def parameter(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.~-]{1,128}", text):
        raise ValueError(f"'{text}' is not the name of a query parameter")
    return text


def slug(text: str) -> str:
    if not re.fullmatch(r"(?!\.+$)[A-Za-z0-9_.-]{1,128}", text):
        raise ValueError(f"'{text}' is not a word of letters, digits and _ . -")
    return text


def repository(text: str) -> str:
    if not re.fullmatch(r"(?:[A-Za-z0-9_.-]+/)?[A-Za-z0-9_.-]{1,100}", LABEL.sub("x", text)):
        raise ValueError(f"'{text}' is not a repository such as acme/widgets")
    return text


def service_url(text: str) -> str:
    """Of something that gatekeeper itself sends a secret to."""
    if "@" in text.partition("://")[2].partition("/")[0]:  # not quoted, since it holds a password
        raise ValueError("leave the user and password out of the URL")
    try:
        parts = urlsplit(text)
        host, port = split_authority(parts.netloc)
    except ValueError:
        raise ValueError(f"'{text}' is not a URL such as https://auth.corp.test/token") from None
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError(f"'{text}' has a space or a character outside ASCII; percent-encode it")
    if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(host)):
        raise ValueError(f"'{text}' would carry a secret in the clear; use https, or http on loopback")
    return parts._replace(netloc=join_authority(host, port), fragment="").geturl()


def nameserver(text: str) -> str:
    host, port = _authority(f"[{text}]" if text.count(":") > 1 and "[" not in text else text)
    if not is_address(host):
        raise ValueError(f"'{text}' is not an address, or an address and port")
    return join_authority(host, port or 53)


def connect_to(text: str) -> str:
    host, port = _authority(text)
    if not is_address(host) and host != LOCALHOST:
        raise ValueError(f"'{text}' is not an address or localhost, with an optional port, as in 127.0.0.1:11434")
    return join_authority(host, port)


def listen(text: str) -> str:
    host, port = _authority(text.replace(LOCALHOST, "127.0.0.1"))
    if not is_address(host) or port is None:
        raise ValueError(f"'{text}' is not an address and port, as in 127.0.0.1:8470")
    return join_authority(host, port)


def url_or_source(text: str) -> str:
    if text.partition(":")[0] in _SOURCES:
        return local_source(text)
    try:
        return service_url(text)
    except ValueError:  # not quoted, since an incoming webhook's URL is a secret
        raise ValueError("expected an https URL, an http URL on loopback, or a source such as env:NAME") from None


def public_url(text: str) -> str:
    """`{node}` stands for the host's name."""
    service_url(text.replace("{node}", "node"))
    if "?" in text or "#" in text:
        raise ValueError(f"'{text}' cannot have a query or a fragment")
    return text.rstrip("/")


def proxy_url(text: str) -> str:
    if "@" in text:  # not quoted, since it holds a password
        raise ValueError("leave the user and password out of the URL; give them as `username` and `password`")
    scheme, _, authority = text.rpartition("://")
    host, port = _authority(authority.removesuffix("/"))
    if scheme.lower() not in ("", "http") or not host:
        raise ValueError(f"'{text}' is not a URL such as http://proxy.corp.test:3128")
    return f"http://{join_authority(host, port or 80)}"


def port_or_off(text: str) -> int:
    """0 is off."""
    if text.lower() in ("off", "false", "no", "none", "null", "~"):
        return 0
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError(f"expected a port, or `off`, found '{text}'")
    return int(text)


def pool(text: str) -> str:
    try:
        network = ipaddress.IPv4Network(text)
    except ValueError:
        raise ValueError(f"'{text}' is not an IPv4 range such as 198.18.0.0/15") from None
    if network.prefixlen > 24:
        raise ValueError(f"{network} is too small: use /24 or wider")
    for reserved in ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"):
        if network.overlaps(ipaddress.IPv4Network(reserved)):
            raise ValueError(f"{network} overlaps {reserved}, which cannot hold the pool")
    return str(network)


def condition(text: str) -> str:
    from gatekeeper.policy.conditions import checked  # slow to import, and a joined run has no need of it

    return checked(text)


def duration(text: str) -> float:
    """In seconds."""
    match = _DURATION.fullmatch(text)
    if match is None or float(match[1]) == 0:
        raise ValueError(f"'{text}' is not a duration such as 30s, 10m or 2h")
    return float(match[1]) * _SECONDS[match[2]]


def size(text: str) -> int:
    """In bytes."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"'{text}' is not a size such as 512K or 8M")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _authority(text: str) -> tuple[str, int | None]:
    """The host is empty if the text is not one."""
    try:
        return split_authority(text)
    except BadName:
        return "", None
