"""Refusing every request and socket that is not signed in, or that another site has made.

A browser sends a host's cookies to all of its ports. So the page lives under a secret path, and
its cookie is sent only for that path, which no server on another port knows. A request needs both.
"""

import hashlib
import hmac
import re
import secrets
import time
from http import HTTPStatus
from urllib.parse import quote

from starlette.datastructures import URL, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainer_service.transport.address import Address

_COOKIE = "corral"
_COOKIE_LIFE_S = 30 * 24 * 3600
_CODE_LIFE_S = 120.0  # A browser that is installed as a snap can take this long to start.
_SIGN_IN_KEYS = ("token", "code")
_WHERE = "Open the URL that `corral ui` printed in its terminal."
_HEADERS = {
    # Vue compiles its templates in the browser, and NiceGUI's page has inline scripts.
    "content-security-policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval'; "
    "img-src 'self' data:; font-src 'self' data:; frame-ancestors 'none'; form-action 'self'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
# Local storage, unlike a cookie, belongs to one port. With the secret path kept there, a browser
# that has signed in finds the page from a plain address such as 127.0.0.1:7700/compare.
REMEMBER_PATH = """<script>localStorage.corralPath = location.pathname.split("/")[1]</script>"""
_NEEDS_TOKEN = f"""<!doctype html><title>corral</title>
<p>This page needs its token. {_WHERE}</p>
<script>
    const secret = localStorage.corralPath;
    const view = location.pathname.replace(/^[/][0-9a-f]{{32}}/, "");
    if (secret && !location.pathname.startsWith("/" + secret))
        location.replace("/" + secret + view + location.search);
</script>
"""


class SingleUseCode:
    """Signs one browser in, within `life_s`. It keeps the token off the browser's command line."""

    def __init__(self, life_s: float = _CODE_LIFE_S) -> None:
        self._life_s = life_s
        self._code = ""
        self._expiry_s = 0.0

    def issue(self) -> str:
        self._code = secrets.token_urlsafe(32)
        self._expiry_s = time.monotonic() + self._life_s
        return self._code

    def redeem(self, text: str) -> bool:
        if not (self._code and _is_same(text, self._code)):
            return False
        self._code = ""
        return time.monotonic() < self._expiry_s


class AuthMiddleware:
    """ASGI middleware around the whole application, so that no route can be left open."""

    def __init__(self, app: ASGIApp, token: str, code: SingleUseCode, *, is_loopback: bool) -> None:
        self._app = app
        self._token = token
        self._code = code
        self._is_loopback = is_loopback
        # Both are derived from the token, so bookmarks last as long as it does. Neither reveals it.
        self._prefix = "/" + _derive(token, "path")[:32]
        self._cookie = _derive(token, "cookie")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._intercept(HTTPConnection(scope))
        if answer is None:
            await self._app(self._without_prefix(scope), receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # The handshake is answered with 403.
        else:
            await answer(scope, receive, send_with_headers)

    def _intercept(self, request: HTTPConnection) -> Response | None:
        """Return a refusal or a redirect, or None if the application may answer."""
        if self._is_from_another_site(request):
            text = f"This request is from another site. {_WHERE}\n"
            return PlainTextResponse(text, HTTPStatus.FORBIDDEN)
        query = request.query_params
        path = request.scope["path"]
        has_token = _is_same(query.get("token", ""), self._token)
        if has_token or self._code.redeem(query.get("code", "")):
            return self._sign_in(request)
        has_prefix = _is_same(path[: len(self._prefix)], self._prefix)
        if not (has_prefix and _is_same(request.cookies.get(_COOKIE, ""), self._cookie)):
            return HTMLResponse(_NEEDS_TOKEN, HTTPStatus.UNAUTHORIZED)
        if path == self._prefix or any(key in query for key in _SIGN_IN_KEYS):
            return self._sign_in(request)
        return None

    def _is_from_another_site(self, request: HTTPConnection) -> bool:
        # A web page can point a name of its own at loopback, but it cannot forge these headers.
        host = request.headers.get("host", "").lower()
        origin = request.headers.get("origin")
        host_without_port = re.sub(r":\d+$", "", host)
        if self._is_loopback and not Address(host_without_port, 0).is_loopback:
            return True
        if origin is None:
            return False
        _, _, origin_host = origin.lower().partition("://")
        return origin_host != host

    def _sign_in(self, request: HTTPConnection) -> Response:
        """Set the cookie, and redirect so that neither the address bar nor a log has the token."""
        view = request.scope["path"].removeprefix(self._prefix).lstrip("/")
        target = URL(f"{self._prefix}/{quote(view)}?{request.query_params}")
        response = RedirectResponse(target.remove_query_params(_SIGN_IN_KEYS), HTTPStatus.SEE_OTHER)
        response.set_cookie(
            _COOKIE,
            self._cookie,
            max_age=_COOKIE_LIFE_S,
            path=self._prefix,
            secure=request.scope["scheme"] == "https",
            httponly=True,
        )
        # corral 0.2.0 left the token itself in a cookie, which the browser sends to every port.
        old_cookie = f"corral-{hashlib.sha256(self._token.encode()).hexdigest()[:8]}"
        if old_cookie in request.cookies:
            response.delete_cookie(old_cookie)
        return response

    def _without_prefix(self, scope: Scope) -> Scope:
        """Pass a request on as a reverse proxy does. NiceGUI then puts the prefix in its URLs."""
        inner = {**scope, "path": scope["path"].removeprefix(self._prefix)}
        MutableHeaders(scope=inner)["x-forwarded-prefix"] = self._prefix
        return inner


def _derive(token: str, purpose: str) -> str:
    return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()


def _is_same(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode())
