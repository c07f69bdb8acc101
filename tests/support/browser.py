"""`corral ui` as a process, and the system's Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000
needs_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="chromium is not on the PATH; Debian's package has it"
)


class Served:
    """A running `corral ui`, with the parts of the URL that it has printed."""

    def __init__(self, commands, *arguments, **options):
        self.started = commands.start("ui", "--no-browser", "--port", 0, *arguments, **options)
        found = self.started.wait_to_say(r"Open ((\S+:(\d+))/\?token=(\S+))\s")
        self.url = found[1]
        self.base = found[2]
        self.port = int(found[3])
        self.token = found[4]


@contextmanager
def chromium(program=None, host="127.0.0.1"):
    expect.set_options(timeout=PATIENCE_MS)
    # Only the page's host resolves, so that the browser's own services reach nothing either.
    arguments = ["--disable-quic", f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program or shutil.which("chromium"), args=arguments
        )
        yield browser
        browser.close()


@contextmanager
def open_page(browser, served, **options):
    """Open the printed URL. At the end, no script has failed and no other host has been asked."""
    faults = []
    context = browser.new_context(
        base_url=served.base, permissions=["clipboard-read", "clipboard-write"], **options
    )
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()

    def note_foreign_request(request):
        if not request.url.startswith((served.base, "data:", "blob:")):
            faults.append(request.url)

    def note_policy_violation(line):
        if "Security Policy" in line.text:
            faults.append(line.text)

    page.on("pageerror", faults.append)
    page.on("request", note_foreign_request)
    page.on("console", note_policy_violation)
    page.goto(served.url)
    yield page
    context.close()
    assert not faults
    assert "Traceback" not in served.started.output
