"""Removing the keys that an agent brings itself from its requests to a brokered host.

With a key of its own, it could send data to an account that the operator cannot see.
"""

import re
from collections.abc import Iterable
from urllib.parse import unquote_plus

from msgspec.structs import replace

from gatekeeper.config import schema
from gatekeeper.policy.model import Request
from gatekeeper.policy.placeholders import find_in_header

KEY_HEADERS = (
    *("authorization", "api-key", "apikey", "x-api-key", "x-api-token", "x-auth-token", "x-auth-key"),
    *("x-access-token", "x-goog-api-key", "x-amz-security-token", "x-vault-token", "private-token", "job-token"),
    *("deploy-token", "ocp-apim-subscription-key"),
)
KEY_PARAMETERS = ("access_token", "api_key", "apikey", "auth_token", "job_token", "oauth_token", "private_token")
_PRESIGNING = (
    *("x-amz-algorithm", "x-amz-credential", "x-amz-date", "x-amz-expires", "x-amz-security-token"),
    *("x-amz-signature", "x-amz-signedheaders", "awsaccesskeyid", "signature"),
)
_NAME = re.compile(r"(?:^|;)([^=;\[]*)")  # some servers split at ';' too, and read `key[]` as `key`


class OwnKeys:
    def __init__(self, credentials: Iterable[schema.Credential]) -> None:
        headers, parameters = {*KEY_HEADERS}, {*KEY_PARAMETERS}
        for spec in credentials:
            headers.update(spec.strip_headers, [spec.header.lower()] if spec.header else [])
            parameters.update(spec.strip_parameters, [spec.parameter] if spec.parameter else [])
            if spec.type == "aws_sigv4":
                parameters.update(_PRESIGNING)
            if (spec.header or "").lower() == "x-goog-api-key":
                parameters.add("key")
        self._headers = frozenset(name.replace("_", "-").encode() for name in headers)
        self._parameters = frozenset(map(_folded, parameters))

    def removed_from(self, request: Request, sparing: re.Pattern[bytes] | None = None) -> Request:
        """`sparing` matches a placeholder that is to be replaced where it stands."""
        headers = [
            (name, value)
            for name, value in request.headers
            if name.lower().replace(b"_", b"-") not in self._headers
            or (sparing is not None and find_in_header(sparing, value))
        ]
        path, _, query = request.target.partition("?")
        if not query:
            return replace(request, headers=headers)
        pairs = query.split("&")
        kept = [pair for pair in pairs if self._parameters.isdisjoint(map(_folded, _NAME.findall(pair)))]
        target = request.target if kept == pairs else f"{path}?{'&'.join(kept)}" if kept else path
        return replace(request, headers=headers, target=target)


def _folded(name: str) -> str:
    """PHP reads '.' and ' ' in a name as '_', and many servers ignore case."""
    return re.sub(r"[-. ]", "_", unquote_plus(name).partition("[")[0].strip().lower())
