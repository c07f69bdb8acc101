"""How a real browser gets into the page, and what it gives away to other servers."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import Served, chromium, needs_chromium, open_page
from tests.support.network import Namespace, can_isolate
from tests.support.processes import ROOT, posix_only, write_script

pytestmark = [needs_chromium, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _stored_run(commands):
    shutil.copytree(ROOT / "tests/fixtures/format-3", commands.folder / "results/ferry")


@pytest.fixture
def other_server():
    """A server on another port of 127.0.0.1, and the headers that it has been sent."""
    requests = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.headers)
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(b"<p>Another server")

    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def open_run(page):
    page.get_by_role("link", name="ferry").click()
    expect(page.get_by_role("img", name="The score by step")).to_be_visible()


def test_another_port_is_sent_nothing_and_bookmarks_work(commands, other_server):
    served = Served(commands)
    (other, requests) = other_server
    with chromium() as browser, open_page(browser, served) as page:
        open_run(page)
        bookmark = page.url
        assert served.token not in bookmark
        page.get_by_role("button", name="Switch between light and dark").click()

        tab = page.context.new_page()
        tab.goto(bookmark)
        tab.evaluate("url => { location.href = url }", f"{other}/run")
        expect(tab.get_by_text("Another server")).to_be_visible()
        assert {each["Cookie"] for each in requests} == {None}
        assert {each["Referer"] for each in requests} <= {None, f"{other}/run"}  # for its own icon
        assert tab.evaluate("document.cookie + localStorage.length") == "0"

        for url in (bookmark, f"{served.base}/run?name=ferry"):
            tab.goto(url)
            expect(tab.get_by_role("heading", level=1)).to_have_text("ferry")
        stranger = browser.new_page()
        stranger.goto(bookmark)
        expect(stranger.get_by_text("This page needs its token")).to_be_visible()


@posix_only("BROWSER variable")
def test_the_browser_is_opened_at_a_url_that_works_once(commands):
    script = write_script(commands.folder / "browser", ["echo", "opened"])
    started = commands.start("ui", "--port", 0, environ={"BROWSER": str(script)})
    url = started.wait_to_say(r"opened (\S+)\s")[1]
    assert url.startswith("http://127.0.0.1:")
    assert started.wait_to_say(r"token=(\S+)")[1] not in url
    with chromium() as browser:
        first = browser.new_page()
        second = browser.new_page()
        first.goto(url)
        open_run(first)
        second.goto(url)
        expect(second.get_by_text("This page needs its token")).to_be_visible()


@pytest.mark.skipif(not can_isolate(), reason="needs network namespaces")
def test_the_page_works_over_tls_beyond_loopback(commands):
    machine = Namespace(commands)
    host = "10.9.0.1"
    machine.ip(f"address add {host}/32 dev lo")
    served = Served(commands, "--host", host, prefix=machine.prefix)
    program = write_script(
        commands.folder / "chromium", [*machine.prefix, shutil.which("chromium")]
    )
    with (
        chromium(program, host) as browser,
        open_page(browser, served, ignore_https_errors=True) as page,
    ):
        open_run(page)
        assert page.url.startswith(f"https://{host}:")
        (cookie,) = page.context.cookies()
        assert cookie["secure"]
        assert not page.context.cookies(f"https://{host}:1/")
        page.get_by_role("button", name="Model").click()
        with page.expect_download() as download:
            page.get_by_text("Latest model").click()
        assert download.value.suggested_filename == "Ferry.onnx"
