"""A stand-in for AWS that verifies Signature Version 4, written from the specification and not with botocore."""

import base64
import hashlib
import hmac
import io
import re
import zlib
from urllib.parse import parse_qsl, quote

KEY_ID, SECRET_KEY, SESSION_TOKEN = "AKIDEXAMPLE", "canary/aws+secret/key", "canary-aws-session-token"
_HEADER = re.compile(r"AWS4-HMAC-SHA256 Credential=([^/]+)/(\S+), ?SignedHeaders=(\S+), ?Signature=([0-9a-f]{64})")


def signature(secret, scope, method, target, signed: dict[str, str], payload: str) -> str:
    path, _, query = target.partition("?")
    pairs = sorted((quote(k, safe=""), quote(v, safe="")) for k, v in parse_qsl(query, keep_blank_values=True))
    canonical = [
        method,
        path if scope.split("/")[2] == "s3" else quote(path),
        "&".join(f"{name}={value}" for name, value in pairs),
        *(f"{name}:{' '.join(value.split())}" for name, value in sorted(signed.items())),
        "",
        ";".join(sorted(signed)),
        payload,
    ]
    text = ["AWS4-HMAC-SHA256", signed["x-amz-date"], scope, hashlib.sha256("\n".join(canonical).encode()).hexdigest()]
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), "\n".join(text)):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


class Aws(dict):
    """Routes for a lab server, for every path. It keeps what is PUT, and gives it back."""

    def __init__(self, session_token=None):
        self.objects = {}
        self.accepted = []  # the scope, and how the payload was signed
        self._session_token = session_token

    def get(self, path):
        return self._answer

    def _answer(self, request):
        body, headers, target = request.read_body(), request.headers, request.seen.target
        [header] = headers.get_all("Authorization")
        key_id, scope, names, given = _HEADER.fullmatch(header).groups()
        signed = {name: ",".join(headers.get_all(name)) for name in names.split(";")}
        digest = hashlib.sha256(body).hexdigest()
        payload = headers["X-Amz-Content-Sha256"] or digest
        valid = (
            given == signature(SECRET_KEY, scope, request.command, target, signed, payload)
            and (key_id, headers["X-Amz-Security-Token"]) == (KEY_ID, self._session_token)
            and {"host", *(name.lower() for name in headers if name.lower().startswith("x-amz-"))} <= set(signed)
            and payload in (digest, "UNSIGNED-PAYLOAD", "STREAMING-UNSIGNED-PAYLOAD-TRAILER")
            and "X-Amz-Signature" not in target
        )
        if not valid:  # as AWS does, it quotes the request
            request.reply(f"<Error><Code>SignatureDoesNotMatch</Code>{headers}</Error>".encode(), 403)
            return
        self.accepted.append((scope.split("/")[1:3], "digest" if payload == digest else payload))
        path = target.partition("?")[0]
        if request.command == "PUT":
            self.objects[path] = _unchunked(body) if payload.startswith("STREAMING") else body
        request.reply(self.objects.get(path, b"{}") if request.command != "PUT" else b"")


def _unchunked(body: bytes) -> bytes:
    stream, content = io.BytesIO(body), bytearray()
    while size := int(stream.readline(), 16):
        content += stream.read(size)
        stream.readline()
    checksum = base64.b64encode(zlib.crc32(content).to_bytes(4))
    assert stream.readline().strip() == b"x-amz-checksum-crc32:" + checksum
    return bytes(content)
