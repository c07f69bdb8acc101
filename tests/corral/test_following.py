"""Following a job through a dashboard that drops its log's stream, or says nothing at all."""

import asyncio
import socket
import threading

import pytest
import requests
from aiohttp import web

from corral.cluster import jobs
from trainer_service.core.errors import CorralError

LOG = "one\ntwo\nthree\nfour\n"


@pytest.fixture(autouse=True)
def _ray_token(monkeypatch):
    """Newer releases of Ray call no dashboard without one."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", "for the mock dashboard")


@pytest.fixture
def dashboard():
    """Each stream of the log gets a little further, and the job fails after the third."""
    streams = []

    async def tail(request):
        streams.append(stream := web.WebSocketResponse())
        await stream.prepare(request)
        await stream.send_str(LOG[: 5 * len(streams)])
        await stream.close()
        return stream

    async def answer(request):
        status = "RUNNING" if len(streams) < 3 else "FAILED"
        job = {"type": "SUBMISSION", "entrypoint": "", "driver_agent_http_address": "http://node"}
        versions = {"version": "4", "ray_version": "2.61.0", "ray_commit": "", "session_name": ""}
        by_path = {"/api/version": versions, "/api/jobs/job/logs": {"logs": LOG}}
        return web.json_response(by_path.get(request.path, job | {"status": status}))

    app = web.Application()
    loop = asyncio.new_event_loop()
    app.add_routes([web.get("/api/jobs/job/logs/tail", tail), web.get("/{any:.*}", answer)])
    runner = web.AppRunner(app)
    port = socket.create_server(("127.0.0.1", 0))
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, port).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield f"http://127.0.0.1:{port.getsockname()[1]}"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_a_job_is_followed_to_its_end_and_each_line_is_shown_once(dashboard):
    cluster = jobs.Cluster(dashboard)
    assert list(cluster.follow("job")) == LOG.split()
    assert cluster.job("job").status == "FAILED"


def test_a_silent_dashboard_is_given_up(monkeypatch):
    request = requests.request

    def impatient_request(*arguments, timeout, **options):
        return request(*arguments, timeout=timeout / 100, **options)

    monkeypatch.setattr(requests, "request", impatient_request)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(CorralError, match="cannot be used"),
    ):
        jobs.Cluster(f"127.0.0.1:{silent.getsockname()[1]}")
