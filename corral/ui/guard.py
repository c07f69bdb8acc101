"""Refusing every request and socket that lacks the page's token, or that another site has made."""

import hashlib
import re
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainer_service.transport.address import Address
from trainer_service.transport.tokens import TokenVerifier

_COOKIE_LIFE_S = 30 * 24 * 3600
_WHERE = "Open the URL that `corral ui` printed in its terminal."
_HEADERS = {
    # Vue compiles its templates in the browser, and NiceGUI's page has inline scripts.
    "content-security-policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval'; "
    "img-src 'self' data:; font-src 'self' data:; frame-ancestors 'none'; form-action 'self'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Guard:
    """ASGI middleware around the whole application, so that no route can be left open."""

    def __init__(self, app: ASGIApp, token: str, *, is_loopback: bool) -> None:
        self._app, self._token, self._is_loopback = app, token, is_loopback
        self._verifier = TokenVerifier.for_token(token)
        # Browsers share a host's cookies among its ports, and several users may serve a page.
        self._cookie = f"corral-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = HTTPConnection(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(_HEADERS)
                if self._is_token(request.query_params.get("token", "")):
                    secure = "; Secure" * (scope["scheme"] == "https")
                    attributes = f"Max-Age={_COOKIE_LIFE_S}; Path=/; HttpOnly; SameSite=Lax{secure}"
                    headers.append("set-cookie", f"{self._cookie}={self._token}; {attributes}")
            await send(message)

        if (refusal := self._find_refusal(request)) is None:
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # The handshake is answered with 403.
        else:
            await refusal(scope, receive, send)

    def _find_refusal(self, request: HTTPConnection) -> PlainTextResponse | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        # A web page can point a name of its own at loopback, but it cannot forge these headers.
        is_foreign_host = (
            self._is_loopback and not Address(re.sub(r":\d+$", "", host), 0).is_loopback
        )
        if is_foreign_host or (origin is not None and origin.lower().partition("://")[2] != host):
            return PlainTextResponse(
                f"This request is from another site. {_WHERE}\n", HTTPStatus.FORBIDDEN
            )
        offered = request.query_params.get("token", ""), request.cookies.get(self._cookie, "")
        if any(map(self._is_token, offered)):
            return None
        return PlainTextResponse(f"This page needs its token. {_WHERE}\n", HTTPStatus.UNAUTHORIZED)

    def _is_token(self, text: str) -> bool:
        return self._verifier.verify(f"Bearer {text}")
