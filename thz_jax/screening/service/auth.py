"""Access control: a request needs the bearer token or, if none is set, a loopback host. Cross-site requests fail."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from thz_jax.screening.service.settings import TOKEN_VARIABLE, is_loopback

SECURITY_HEADERS = [
    (
        "Content-Security-Policy",
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]
"""Sent with every response. They allow only same-origin scripts, and prevent embedding and the caching of verdicts."""

_BEARER = HTTPBearer(
    auto_error=False, description=f"The value of {TOKEN_VARIABLE}, if the service was started with it."
)


def make_auth_dependency(token: str | None) -> Callable[..., Awaitable[None]]:
    """Returns a FastAPI dependency that rejects unauthorized requests with status 401 or 403.

    Args:
      token: the bearer token that requests must send, or None to accept only direct requests to a loopback host.
    """

    async def authorize_request(
        request: Request, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
    ) -> None:
        if _is_cross_site(request):
            raise HTTPException(403, "cross-site requests are not allowed")
        if token is None:
            # DNS rebinding: another site can resolve its own name to 127.0.0.1, and so count as the same origin.
            if not is_loopback(request.url.hostname or ""):
                raise HTTPException(403, "without a token, the Host header must be localhost or a loopback address")
            if _is_proxied(request):
                raise HTTPException(403, f"requests through a proxy require a token; set {TOKEN_VARIABLE}")
        elif not (credentials and hmac.compare_digest(credentials.credentials.encode(), token.encode())):
            raise HTTPException(401, "send the token as 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"})

    return authorize_request


def _is_proxied(request: Request) -> bool:
    """Returns True if `request` has a forwarding header, or uses HTTP/1.0 as an unconfigured nginx does."""
    has_forwarding_header = any(name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
    return has_forwarding_header or request.scope["http_version"] == "1.0"


def _is_cross_site(request: Request) -> bool:
    """Returns True if a browser sent `request` from another origin.

    A page cannot forge either header. Browsers send Sec-Fetch-Site only over HTTPS and to loopback hosts, so Origin is
    the fallback.
    """
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site not in ("same-origin", "none")  # "none" is a URL that the user entered
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
