"""The page's routes, and the web server.

Threads: views run on the event loop, and do all that blocks in `asyncio.to_thread`.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Query
from nicegui import app, ui
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse

from corral.results.catalog import RunCatalog
from corral.ui.agent import AgentView
from corral.ui.compare import CompareView
from corral.ui.guard import AuthMiddleware, SingleUseCode
from corral.ui.overview import OverviewView
from corral.ui.run_page import RunView, show_run_page
from corral.ui.runs import RunsView
from corral.ui.workers import WorkersView
from trainer_service.transport.tls import TlsIdentity

_FAVICON = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">
    <rect width="16" height="16" rx="4" fill="#2563eb"/>
    <path d="M3 12l3-4 3 2 4-6" fill="none" stroke="#fff" stroke-width="1.8"/>
</svg>"""
_RECONNECT_S = 10.0


def serve(
    catalog: RunCatalog,
    listening: socket.socket,
    token: str,
    code: SingleUseCode,
    identity: TlsIdentity | None,
    *,
    is_loopback: bool,
    on_start: Callable[[], None],
) -> None:
    """Serve until Ctrl-C."""
    _add_routes(catalog)
    ui.add_css(Path(__file__).with_name("style.css").read_text("utf-8"), shared=True)
    app.on_startup(on_start)
    outer = FastAPI(openapi_url=None)
    ui.run_with(
        outer,
        title="corral",
        favicon=_FAVICON,
        dark=None,
        language="en-US",
        tailwind=False,
        reconnect_timeout=_RECONNECT_S,
        gzip_middleware_factory=None if is_loopback else GZipMiddleware,
        show_welcome_message=False,
    )
    guarded = AuthMiddleware(outer, token, code, is_loopback=is_loopback)
    # No access log, since a URL may hold the token.
    config = uvicorn.Config(
        guarded, log_level="error", access_log=False, timeout_graceful_shutdown=2
    )
    config.load()
    config.ssl = identity.context if identity else None
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listening])


def _add_routes(catalog: RunCatalog) -> None:
    # NiceGUI's own handler prints the URL, which may be a mistyped one with the token in it.
    @app.exception_handler(HTTPStatus.NOT_FOUND)
    def not_found(*_: object) -> PlainTextResponse:
        return PlainTextResponse("There is no such page.\n", HTTPStatus.NOT_FOUND)

    @ui.page("/")
    def runs() -> None:
        RunsView(catalog)

    def add_run_page(path: str, view: type[RunView]) -> None:
        @ui.page(path)
        async def page(name: str = "", behavior: str = "") -> None:
            show_run_page(name, await asyncio.to_thread(catalog.open, name), behavior, view)

    for view in (OverviewView, AgentView, WorkersView):
        add_run_page(view.path, view)

    @ui.page("/compare")
    def compare(
        run: Annotated[list[str] | None, Query()] = None,
        tag: str = "",
        axis: str = "",
        smoothing: str = "",
        zoom: str = "",
    ) -> None:
        CompareView(catalog, run or [], tag, axis, smoothing, zoom)
