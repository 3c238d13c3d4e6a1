"""The ways in which a server might read a request's method and headers."""

from gatekeeper.policy.model import Request

# Many frameworks act on these instead of the request's own method.
_METHOD_OVERRIDES = frozenset({b"x-http-method-override", b"x-http-method", b"x-method-override"})


def method_readings(request: Request) -> list[str]:
    methods = [request.method]
    for name, value in request.headers:
        if name[:1] in (b"x", b"X") and name.lower().replace(b"_", b"-") in _METHOD_OVERRIDES:
            method = value.decode("latin-1").upper()
            if method not in methods:
                methods.append(method)
    return methods


def header_readings(request: Request) -> list[dict[str, list[str]]]:
    headers = {"host": [request.authority]}
    if request.upgrade is not None:
        headers["upgrade"] = [request.upgrade]
    for name, value in request.headers:
        headers.setdefault(name.decode().lower(), []).append(value.decode(errors="replace"))
    if not any("_" in name for name in headers):
        return [headers]
    dashed: dict[str, list[str]] = {}  # CGI, and what descends from it, cannot tell '_' from '-'
    for key, values in headers.items():
        dashed.setdefault(key.replace("_", "-"), []).extend(values)
    return [headers, headers | dashed]
