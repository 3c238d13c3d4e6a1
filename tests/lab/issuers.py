"""OAuth2 token endpoints that check what they are sent."""

import base64
import json
import threading
import time
from functools import cache
from urllib.parse import parse_qs

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

TOKEN_URL = "https://auth.other.test/token"
EMAIL = "agents@project.iam.cloud.example"


class RotatingIssuer:
    """Each refresh token works once. A second use is kept in `replayed`."""

    def __init__(self, server, *supplied):
        self.valid, self.used, self.replayed, self.clients = set(supplied), [], [], []
        self.lifetime = 3600
        self.open = threading.Event()
        self.open.set()
        server.routes["/token"] = self.answer

    def answer(self, request):
        form = _form(request)
        assert form["grant_type"] == "refresh_token"
        basic = base64.b64decode((request.headers["Authorization"] or "").removeprefix("Basic ")).decode()
        self.clients.append(basic or form["client_id"])
        if (token := form["refresh_token"]) not in self.valid:
            self.replayed.append(token)
            request.reply(json.dumps({"error": "invalid_grant", "error_description": token}).encode(), 400)
            return
        reply = {"access_token": f"canary-access-{len(self.used) + 1}", "expires_in": self.lifetime}
        reply["refresh_token"] = f"canary-refresh-{len(self.used) + 1}"
        self.valid ^= {token, reply["refresh_token"]}
        self.used.append(token)
        self.open.wait(60)
        request.reply(json.dumps(reply).encode())


@cache
def _key():
    return rsa.generate_private_key(65537, 2048)


def key_file(**changed) -> dict:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    fields = {"type": "service_account", "project_id": "project", "private_key_id": "1a2b", "client_email": EMAIL}
    pem = _key().private_bytes(*form).decode()
    return fields | {"private_key": pem, "token_uri": "https://docs.forge.test/token"} | changed


def service_account_issuer(server) -> list[dict]:
    """Gives the claims of the assertions that it accepts."""
    accepted = []

    def answer(request):
        form = _form(request)
        assert form.keys() == {"grant_type", "assertion"} and not request.headers["Authorization"]
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        assert jwt.get_unverified_header(form["assertion"])["kid"] == "1a2b"
        claims = jwt.decode(form["assertion"], _key().public_key(), ["RS256"], audience=TOKEN_URL, issuer=EMAIL)
        assert claims["iat"] <= time.time() < claims["exp"] <= claims["iat"] + 3600
        accepted.append(claims)
        request.reply(b'{"access_token": "canary-account-token", "expires_in": 3599, "token_type": "Bearer"}')

    server.routes["/token"] = answer
    return accepted


def _form(request):
    return {name: value for name, [value] in parse_qs(request.read_body().decode()).items()}
