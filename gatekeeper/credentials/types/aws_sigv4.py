"""`type: aws_sigv4`: signing a request afresh for AWS, with botocore."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

import msgspec
from msgspec.structs import replace

from gatekeeper.credentials.credential import Credential, Fetch, Injected, Injection, latest, with_headers
from gatekeeper.credentials.redaction import Replacement
from gatekeeper.credentials.scrubbing.scrubber import Field
from gatekeeper.credentials.sources.files import SecretUnavailable, one_line
from gatekeeper.credentials.sources.renewing import Lease
from gatekeeper.credentials.sources.services import Services
from gatekeeper.credentials.types.tokens import seconds_until
from gatekeeper.policy import schema
from gatekeeper.policy.credentials.placeholders import AWS_SECRET
from gatekeeper.policy.model import Refused, Request, refusal

_S3_SERVICES = ("s3", "s3-object-lambda", "s3-outposts", "s3express")
# These answer with new keys, and no IAM policy can deny sts:GetSessionToken.
_ISSUING_SERVICES = ("iam", "sts")
_ISSUED_KEYS = Field(b"<SecretAccessKey>"), Field(b'"SecretAccessKey"')
_DIGEST_HEADER = b"x-amz-content-sha256"
_HEADER_ONLY = re.compile(rb"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_SCOPE = re.compile(r"Credential=[^/\s]{0,256}/[0-9]{8}/([a-z0-9-]{1,64})/([a-z0-9-]{1,64})/aws4_request")
_VERSION_2 = re.compile(r"^AWS \S|[ &]AWSAccessKeyId=")  # boto3 presigns with it by default
_REGIONAL_S3 = re.compile(r"(?:.*\.)?s3[.-](?:[a-z]+\.){0,2}([a-z]{2}(?:-[a-z]+)+-[0-9]+)\..*")
_GLOBAL_S3 = re.compile(r"(?:^|\.)s3(?:-accelerate(?:\.dualstack)?)?\.amazonaws\.com$")
_USUAL_REGION = "us-east-1"  # what other stores expect, unless they are set up with another
_SIGNED = re.compile(rb"x-amzn?-.*|content-(type|md5|length|encoding)|range|if-.*")


class Keys(NamedTuple):
    """A set of AWS keys."""

    key_id: bytes
    secret: bytes
    session_token: bytes | None = None

    @property
    def secrets(self) -> tuple[bytes, ...]:
        return tuple(filter(None, (self.secret, self.session_token)))


class Scope(NamedTuple):
    """The region and service that a signature is for."""

    region: str | None  # None if only the server knows it. Signature Version 2 needs none.
    service: str

    @property
    def stores_objects(self) -> bool:
        return self.service in _S3_SERVICES


def read_process_output(data: bytes) -> tuple[Keys, object]:
    """The keys and the expiry time that a `credential_process` prints."""
    try:
        found = msgspec.json.decode(data, type=dict[str, Any])
        token = found.get("SessionToken")
        required = (one_line(found[name].encode()) for name in ("AccessKeyId", "SecretAccessKey"))
        return Keys(next(required), next(required), one_line(token.encode()) if token else None), found.get(
            "Expiration"
        )
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError, AttributeError):
        raise SecretUnavailable(
            "does not hold JSON with AccessKeyId and SecretAccessKey; for a bare secret key, give `access_key_id`"
        ) from None


def scope_of(request: Request, spec: schema.Credential) -> Scope:
    """A request's scope: from the credential, or else from the signature that the client made with its placeholder."""
    stated = b"".join(value for name, value in request.headers if name.lower() == b"authorization")
    claims = (stated + b" " + unquote_to_bytes(request.target.partition("?")[2])).decode("latin-1")
    match = _SCOPE.search(claims)
    if match is None and spec.service in (None, "s3") and _VERSION_2.search(claims):
        return Scope(spec.region or _region_of(request.host), "s3")
    region, service = spec.region or (match and match[1]), spec.service or (match and match[2])
    if not (region and service):
        raise Refused(
            refusal(
                "the request has no AWS Signature Version 4 that names its region and service",
                "Sign it with the placeholder keys, or give the credential a `region` and a `service`.",
                "low",
            )
        )
    return Scope(region, service)


def _region_of(host: str) -> str | None:
    """The region of an S3 endpoint. AWS's global one serves buckets of every region."""
    if _GLOBAL_S3.search(host):
        return None
    return match[1] if (match := _REGIONAL_S3.fullmatch(host)) else _USUAL_REGION


class AwsCredential(Credential):
    """AWS keys, from one source for each part or from the output of a `credential_process`."""

    is_sent_as_read = False

    def __init__(self, name: str, spec: schema.Credential, fetches: dict[str, Fetch], services: Services) -> None:
        super().__init__(name, spec, fetches, services)
        self._keys = self.renewing(self._read_keys, Keys, "keys")
        _botocore()

    def inject(self, secret: bytes, placeholder: str) -> Injection:
        raise TypeError("a signature takes all of the keys, and a request")

    async def prepare(self, request: Request, placeholder: str) -> Injection:
        return Signature(await self._keys.get(), scope_of(request, self.spec))

    async def shared_values(self) -> Sequence[Keys]:
        return await self._keys.shared_values()

    def secrets_in(self, value: Keys, placeholder: str) -> tuple[bytes, ...]:
        return value.secrets

    def signs_body(self, request: Request) -> bool:
        stores_objects = scope_of(request, self.spec).stores_objects
        return not stores_objects and all(name.lower() != _DIGEST_HEADER for name, _ in request.headers)

    def doubt(self) -> None:
        self._keys.doubt()

    async def replacement(self, placeholder: str) -> Replacement:
        keys = await latest(self._keys)
        secrets = keys.secrets if keys else None
        return Replacement(placeholder, secrets, (*self.variables(), AWS_SECRET, "AWS_SESSION_TOKEN"))

    async def _read_keys(self) -> Lease[Keys]:
        """Read all parts together, since a key's id and its secret rotate together."""
        leases = {key: await fetch() for key, fetch in self.fetches.items()}
        seconds = min(lease.seconds for lease in leases.values())
        if self.spec.access_key_id is None:
            keys, expiry = read_process_output(leases["from"].value)
            return Lease(keys, min(seconds, seconds_until(expiry) or math.inf))
        parts = {key: one_line(lease.value) for key, lease in leases.items()}
        key_id = parts.get("access_key_id") or self.spec.access_key_id.encode()
        return Lease(Keys(key_id, parts["from"], parts.get("session_token")), seconds)


class Signature:
    """Signs requests with a set of keys."""

    def __init__(self, keys: Keys, scope: Scope) -> None:
        self.secrets = keys.secrets
        self._keys = keys
        self._scope = scope

    def apply(self, request: Request, body_digest: str | None) -> Injected:
        headers = [field for field in request.headers if field[0].lower() != b"x-amz-date"]
        stated = [value for name, value in headers if name.lower() == _DIGEST_HEADER]
        if len(stated) > 1 or (stated and not _HEADER_ONLY.fullmatch(stated[0])):
            advice = "Have the client turn off chunk signing, or send UNSIGNED-PAYLOAD."
            raise Refused(refusal("a body whose chunks are each signed cannot be signed again", advice, "low"))
        if not stated and body_digest is None and self._scope.region is not None:
            stated = [b"UNSIGNED-PAYLOAD"]
            headers.append((_DIGEST_HEADER, stated[0]))
        target = _canonical_target(request.target, self._scope)
        botocore = _botocore()
        draft = botocore.awsrequest.AWSRequest(request.method, f"https://{request.authority}{target}")
        draft.headers["host"] = request.authority
        for name, value in headers:
            if _SIGNED.fullmatch(name.lower()):
                draft.headers[name.decode().lower()] = value.decode(errors="replace")
        credentials = botocore.credentials.Credentials(*(part and part.decode(errors="replace") for part in self._keys))
        if self._scope.region is None:
            bucket = _GLOBAL_S3.sub("", request.host)
            draft.auth_path = f"/{bucket}{target.partition('?')[0]}" if bucket else None
            signer = botocore.auth.HmacV1Auth(credentials)
            headers = [field for field in headers if field[0].lower() != b"date"]
        else:
            signer_type = botocore.auth.S3SigV4Auth if self._scope.stores_objects else botocore.auth.SigV4Auth
            signer = signer_type(credentials, self._scope.service, self._scope.region)
            signer.payload = lambda _: stated[0].decode() if stated else body_digest  # the draft has no body to hash
        signer.add_auth(draft)
        names = ("Date", "X-Amz-Date", "X-Amz-Security-Token", "Authorization")
        added = [(name.encode(), draft.headers[name].encode()) for name in names if name in draft.headers]
        # AWS quotes a signature that it refuses, and whoever has that can repeat the request.
        signature = re.split(b"Signature=|:", added[-1][1])[-1]
        issued = _ISSUED_KEYS if self._scope.service in _ISSUING_SERVICES else ()
        sent = replace(request, headers=headers, target=target if self._scope.stores_objects else request.target)
        return Injected(with_headers(sent, added), (signature, *issued), self._scope.stores_objects)


def _canonical_target(target: str, scope: Scope) -> str:
    """A target encoded exactly as AWS encodes it to check a signature. botocore expects that, and encodes no more."""
    path, _, query = target.partition("?")
    pairs = query.replace("+", " ").split("&")
    if scope.stores_objects:
        path = quote(unquote_to_bytes(path))
        pairs = [pair for pair in pairs if not pair.startswith("Expires=")]  # what is left of a Version 2 signature
    encoded = (
        "=".join(quote(unquote_to_bytes(half), safe="") for half in pair.split("=", 1)) for pair in pairs if pair
    )
    return f"{path}?{'&'.join(encoded)}".removesuffix("?")


def _botocore() -> Any:
    """botocore is slow to import, so only a broker with an AWS credential does."""
    import botocore.auth
    import botocore.awsrequest
    import botocore.credentials

    return botocore
