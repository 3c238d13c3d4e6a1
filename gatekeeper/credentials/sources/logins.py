"""What the supervisor's child hands the broker for a credential of type `kubeconfig`."""

from msgspec import Struct

from gatekeeper.policy.model import Headers


class Login(Struct, frozen=True):
    """One context's secrets, and how its server is verified. What it does not have is empty."""

    token: bytes
    chain: bytes
    key: bytes
    ca: bytes
    server_name: str | None
    headers: Headers  # for a context that acts as another user
    seconds: float  # for how long it is good
