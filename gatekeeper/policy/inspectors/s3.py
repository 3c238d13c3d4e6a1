"""Requests to S3, and to the stores that copy its API.

A query's parameter or a header can turn a read or a write of one object into anything else, and each store adds its
own. So a request has an action only if all of them are known to be harmless. A request does not show whether its bucket
is in the host's name or in the path, so the rules, which know the host, say that.
"""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from html import escape
from typing import ClassVar, NamedTuple
from urllib.parse import quote, unquote

from gatekeeper.core import limits
from gatekeeper.core.text import clipped, printable
from gatekeeper.policy.inspectors import Body, Facts, Inspector, Item, Refusal, Unreadable
from gatekeeper.policy.inspectors.variable import Variable, no_wildcard, one_of
from gatekeeper.policy.model import Request
from gatekeeper.policy.readings import AmbiguousPath, readings

_ACTIONS = ("read", "list", "locate", "write", "delete", "delete_batch")
_READING = "partNumber response-cache-control response-content-disposition response-content-encoding "
_READING += "response-content-language response-content-type response-expires"
_LISTING = "prefix delimiter encoding-type max-keys"
# The method, the parameters that it must have, those that it may have, and the action. The first that fits counts.
_CALLS = [
    (method, frozenset(needed.split()), frozenset(f"{needed} {optional}".split()), action)
    for method, needed, optional, action in (
        ("GET", "", _READING, "read"),
        ("HEAD", "", _READING, "read"),
        ("GET", "", f"{_LISTING} marker", "list"),
        ("GET", "list-type", f"{_LISTING} continuation-token start-after fetch-owner", "list"),
        ("GET", "location", "", "locate"),
        ("PUT", "", "", "write"),
        ("POST", "uploads", "", "write"),
        ("PUT", "uploadId partNumber", "", "write"),
        ("GET", "uploadId", "max-parts part-number-marker", "write"),
        ("GET", "tagging", "", "write"),  # the AWS CLI starts a multipart copy with it
        ("POST", "uploadId", "", "write"),
        ("DELETE", "uploadId", "", "write"),
        ("DELETE", "", "", "delete"),
        ("POST", "delete", "", "delete_batch"),
    )
]
_SOURCE = "x-amz-copy-source"
_OWN_HEADERS = (
    r"x-amz-(?:date|content-sha256|security-token|user-agent|api-version|te|request-payer|storage-class|mp-object-size"
    r"|(?:source-)?expected-bucket-owner|decoded-content-length|sdk-checksum-algorithm|checksum-[a-z0-9]+"
    r"|(?:metadata|tagging|object-annotation)-directive|optional-object-attributes"
    r"|if-match-[a-z-]+|copy-source-(?:range|if-[a-z-]+)"
    r"|(?:copy-source-)?server-side-encryption[a-z0-9-]*"
    r"|meta-(?!.*snowball).*)"  # MinIO unpacks an archive that has one of those, to the names in it
    r"|content-(?:type|md5|disposition|encoding|language)|cache-control|expires"
)
_HEADER = re.compile(
    rf"{_OWN_HEADERS}|host|authorization|date|content-length|range|if-[a-z-]+|accept[a-z-]*|user-agent|trailer|pragma"
    r"|priority|origin|referer|cookie|sec-fetch-[a-z]+|amz-sdk-[a-z-]+|x-amzn-trace-id|x-request-id|traceparent"
    r"|tracestate|baggage|b3|x-b3-[a-z]+|sentry-trace|x-datadog-[a-z-]+"
)
# A presigned URL has its signature in the query, and may have headers there.
_PRESIGNING = re.compile(
    rf"{_OWN_HEADERS}|x-amz-(?:algorithm|credential|expires|signedheaders|signature)|awsaccesskeyid|signature|x-id"
)
_VALUES = {
    "x-amz-acl": re.compile(r"private|bucket-owner-full-control"),
    "x-amz-trailer": re.compile(r"x-amz-checksum-[a-z0-9]+", re.IGNORECASE),
}
_UPLOAD_ID = re.compile(r"(?!\.+\Z)[\w.~=+-]+", re.ASCII)  # a store may make a folder's name of it
_POSITIONS = ("marker", "start-after", "continuation-token")
# AWS keeps a listing within its prefix. Other names in its domain, such as a load balancer's, lead to any store.
_AWS_HOST = re.compile(
    r"(?:.+\.)?s3(?:-[a-z0-9-]+)?(?:\.dualstack)?(?:\.[a-z]+(?:-[a-z]+)+-[0-9]+)?(?:\.vpce)?\.amazonaws\.com(?:\.cn)?"
)
_BADLY_ENCODED = re.compile(r"%(?![0-9a-fA-F]{2})|[^ -~]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")

_SPACE = r"[ \t\r\n]*+"
_START = re.compile(
    rf"""(?:<\?xml version=(["'])1\.0\1(?: encoding=(["'])(?i:utf-8)\2)?(?: standalone=(["'])(?:yes|no)\3)? ?\?>)?"""
    rf"""{_SPACE}<Delete(?: xmlns=(["'])[\w:/.-]++\4)?>{_SPACE}""",
    re.ASCII,
)
_CONDITIONS = rf"""(?:<(?P<TAG>ETag|Size|LastModifiedTime)>(?:[\w ,:."+-]|&quot;|&#34;)*+</(?P=TAG)>{_SPACE})*+"""
_ENTRY = re.compile(
    rf"(?:<Quiet>(?:true|false)</Quiet>|<Object>{_SPACE}{_CONDITIONS.replace('TAG', 'before')}"
    rf"<Key>(?P<key>[^<]++)</Key>{_SPACE}{_CONDITIONS.replace('TAG', 'after')}</Object>){_SPACE}",
    re.ASCII,
)
_END = re.compile(rf"</Delete>{_SPACE}")
_ENTITY = re.compile(r"&(?:(amp|lt|gt|quot|apos)|#([0-9]{1,7})|#x([0-9a-fA-F]{1,6}));|&")
_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}


class Call(NamedTuple):
    """What a request asks of a store. Names are decoded."""

    action: str = ""
    path: str = ""
    prefix: str = ""  # of a listing
    source: str = ""  # of a copy, as /BUCKET/KEY


def read_call(request: Request) -> Call:
    """Raises Unreadable for anything but a plain call about objects."""
    parameters = _parameters(request.target.partition("?")[2])
    fitting = (call for call in _CALLS if call[0] == request.method and call[1] <= parameters.keys() <= call[2])
    if (call := next(fitting, None)) is None or request.upgrade is not None:
        named = f"?{clipped('&'.join(parameters), 100)}" if parameters else "no parameter"
        raise Unreadable(f"{request.method} with {named} is no plain read, write, deletion or listing of objects")
    if not _UPLOAD_ID.fullmatch(parameters.get("uploadId", "none")):
        raise Unreadable("the upload's id has an unusual character")
    prefix = _checked(parameters.get("prefix", ""))
    for name in parameters.keys() & _POSITIONS:
        position, delimiter = _checked(parameters[name]), parameters.get("delimiter", "")
        is_within = _is_within(position, prefix, delimiter, is_token=name == "continuation-token")
        if not is_within and not _AWS_HOST.fullmatch(request.host):
            raise Unreadable(f"the listing's {name} lies outside its prefix")
    if request.method == "POST" and any("multipart/" in kind for kind in request.values_of(b"content-type")):
        raise Unreadable("a form names its own object and ACL")
    sources: list[str] = []
    for raw_name, raw_value in request.headers:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        if name == _SOURCE and request.method == "PUT" and not sources:
            sources.append(_source(value))
        elif not _is_harmless(_HEADER, name, value):
            raise Unreadable(f"the header {clipped(name, 100)} could do more than read or write an object")
    return Call(call[3], _checked(_decoded(request.path)), prefix, "".join(sources))


def deleted_keys(data: bytes) -> list[str]:
    """The keys in the body of a batch delete. Only the form that SDKs write is read. Raises Unreadable."""
    keys: list[str] = []
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise Unreadable("the batch delete is not UTF-8") from None
    found, end = _START.match(text), 0
    for _ in range(limits.S3_DELETED_KEYS + 2):  # the start, and Quiet
        if found is None:
            break
        if key := found.groupdict().get("key"):
            keys.append(_checked(_ENTITY.sub(_character, key)))
        found = _ENTRY.match(text, end := found.end())
    if not (0 < len(keys) <= limits.S3_DELETED_KEYS and _END.fullmatch(text, end)):
        raise Unreadable(f"a batch delete must be plain XML with 1 to {limits.S3_DELETED_KEYS} keys, and no version")
    return keys


def _character(entity: re.Match[str]) -> str:
    if entity[1]:
        return _ENTITIES[entity[1]]
    number = int(entity[2]) if entity[2] else int(entity[3] or "0", 16)
    if not 0 < number <= 0x10FFFF or 0xD800 <= number <= 0xDFFF:
        raise Unreadable("a key in the batch delete has an unknown entity")
    return chr(number)


def _parameters(query: str) -> dict[str, str]:
    """The parameters that say what the call is. A name that is encoded matches none that is known."""
    found = {}
    if ";" in query:
        raise Unreadable("the query has a ';', at which some stores split it")
    for name, _, value in (pair.partition("=") for pair in query.split("&") if pair):
        if name in found:
            raise Unreadable("the query repeats a parameter")
        if "%" in name or not _is_harmless(_PRESIGNING, name.lower(), value):
            found[name] = _decoded(value.replace("+", " "))
    return found


def _is_within(position: str, prefix: str, delimiter: str, *, is_token: bool) -> bool:
    """SeaweedFS lists whichever folder a position names, whatever the prefix is. Its tokens are names too.

    It first drops a delimiter from the position's end, so `a/b/` can name the folder `a`.
    """
    name = position.removesuffix(delimiter)
    if (name.startswith(prefix) and len(delimiter) <= 1) or "/" not in unquote(name):
        return True
    with suppress(ValueError):  # another store's token may be a name in base64
        return is_token and base64.b64decode(position, validate=True).startswith(prefix.encode())
    return False


def _is_harmless(known: re.Pattern[str], name: str, value: str) -> bool:
    return bool(_VALUES[name].fullmatch(value) if name in _VALUES else known.fullmatch(name))


def _source(value: str) -> str:
    """Stores differ on a '+', on a list, and on whether they decode before they look for a version."""
    source = _decoded(value)
    if re.search(r"[+?#,]", value) or re.search(r"[?&]versionid", source, re.IGNORECASE):
        raise Unreadable("a copy's source must be percent-encoded, and name no version")
    return _checked(f"/{source.removeprefix('/')}")


def _decoded(text: str) -> str:
    with suppress(UnicodeDecodeError):
        if not _BADLY_ENCODED.search(text):
            return unquote(text, errors="strict")
    raise Unreadable("a name is not percent-encoded UTF-8")


def _checked(name: str) -> str:
    """A name that no store could resolve to one outside its folder."""
    if _CONTROL.search(name) or len(name) > limits.S3_NAME_CHARACTERS:
        raise Unreadable("a name has a control character, or is too long")
    try:
        if "." in name or "%" in name:
            readings(quote(f"/{name.strip()}"))
    except AmbiguousPath:
        raise Unreadable("a name has a '.' or '..' segment, or can be read in too many ways") from None
    return name


class S3Inspector(Inspector):
    """A request that cannot be read has no action, so that another rule can still allow it."""

    name = "s3"
    variables: ClassVar[Mapping[str, Variable]] = {
        "s3.action": Variable("string", checks={"": one_of(_ACTIONS, {"get": "read", "put": "write"})}),
        "s3.path": Variable("string", checks={"": no_wildcard}),
        "s3.prefix": Variable("string", checks={"": no_wildcard}),
        "s3.source": Variable("string", checks={"": no_wildcard}),
        "s3.deleted": Variable("list<string>", "body", {"[]": no_wildcard}),
    }

    def __init__(self) -> None:
        self._call: Call | None = None
        self._objection = ""

    def head(self, request: Request, method: str, path: str) -> Facts:
        """A store decodes a path once, so the call is the same for each reading."""
        return {f"s3.{name}": value for name, value in self._read(request)._asdict().items()}

    def items(self, body: Body, reads: frozenset[str]) -> list[list[Item]]:
        is_batch = self._read(body.request).action == "delete_batch"
        return [[Item("", {"s3.deleted": deleted_keys(body.whole()) if is_batch else []})]]

    def refusal(self, body: Body, reason: str, advice: str) -> Refusal | None:
        """SDKs print the code and the message of an XML error."""
        if self._call is None:
            return None
        cause = f"{reason}: {printable(self._objection)}" if self._objection else reason
        if self._call.action == "list" and not self._call.prefix.endswith("/"):
            cause += ". To list a folder, give a prefix that ends with a slash"
        message = escape(f"{cause}. {advice}", quote=False)
        error = f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>"
        return Refusal(b"application/xml", f'<?xml version="1.0" encoding="UTF-8"?>\n{error}\n'.encode())

    def _read(self, request: Request) -> Call:
        if self._call is None:
            try:
                self._call = read_call(request)
            except Unreadable as error:
                self._call, self._objection = Call(), str(error)
        return self._call
