"""Who may reach the page."""

import http.client
import socket
import ssl

import psutil
import pytest

from tests.support.browser import Served
from tests.support.network import Namespace, can_isolate, make_certificates
from tests.support.processes import Commands, posix_only, python

pytestmark = pytest.mark.slow

SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport=websocket"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    commands = Commands(tmp_path_factory.mktemp("guard"))
    yield Served(commands)
    commands.kill_leftovers()


def get(served, path, headers=None, connection_type=http.client.HTTPConnection, **options):
    connection = connection_type("127.0.0.1", served.port, **options)
    connection.request("GET", path, headers=headers or {})
    response = connection.getresponse()
    text = response.read().decode() if response.status != 101 else ""
    connection.close()
    return response.status, response.headers, text


def cookie(served):
    return {"Cookie": get(served, f"/?token={served.token}")[1]["set-cookie"].partition(";")[0]}


@pytest.mark.parametrize(
    "path", ["/", "/run?name=a", "/?token=wrong", "/?token=%FF", "/favicon.ico", "/nothing"]
)
def test_a_request_without_the_token_is_told_where_the_url_is(served, path):
    status, headers, text = get(served, path)
    assert (status, "set-cookie" in headers) == (401, False)
    assert "`corral ui` printed" in text


def test_the_token_becomes_a_cookie_that_scripts_cannot_read(served):
    assert "HttpOnly" in get(served, f"/?token={served.token}")[1]["set-cookie"]
    status, headers, text = get(served, "/compare", cookie(served))
    assert status == 200
    assert "default-src 'self'" in headers["content-security-policy"]
    assert served.token not in text


@pytest.mark.parametrize(
    "foreign",
    [
        {"Host": "game.example"},
        {"Host": "127.0.0.1.game.example"},
        {"Origin": "http://game.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_another_site_is_refused_even_with_the_token(served, foreign):
    assert get(served, "/", cookie(served) | foreign)[0] == 403
    assert get(served, SOCKET, cookie(served) | UPGRADE | foreign)[0] == 403


def test_the_socket_needs_the_token(served):
    assert get(served, SOCKET, UPGRADE)[0] == 403
    assert get(served, SOCKET, cookie(served) | UPGRADE | {"Origin": served.base})[0] == 101


def test_it_listens_only_on_loopback_leaves_no_file_and_ends_on_ctrl_c(commands):
    served = Served(commands)
    family = (process := psutil.Process(served.started.process.pid)).children() + [process]  # noqa: RUF005
    sockets = (each for p in family for each in p.net_connections())
    listening = [each.laddr for each in sockets if each.laddr and not each.raddr]
    assert listening == [("127.0.0.1", served.port)]
    assert get(served, "/", cookie(served))[0] == 200
    served.started.press_ctrl_c()
    assert served.started.finish() == 0
    assert "Traceback" not in served.started.output
    assert [path.name for path in commands.folder.iterdir()] == ["output-1.log"]
    assert Served(commands).token == served.token, "bookmarks go on working"


def test_it_serves_with_the_users_own_certificate(commands):
    make_certificates(commands.folder, "127.0.0.1")
    served = Served(commands, "--tls-cert", "cert.pem", "--tls-key", "key.pem")
    context = ssl.create_default_context(cafile=commands.folder / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    path = f"/?token={served.token}"
    status, headers, _ = get(served, path, None, http.client.HTTPSConnection, context=context)
    assert (status, "Secure" in headers["set-cookie"]) == (200, True)


@pytest.mark.skipif(not can_isolate(), reason="needs network namespaces")
def test_beyond_loopback_it_speaks_tls(commands):
    machine = Namespace(commands)
    served = Served(commands, "--host", "0.0.0.0", prefix=machine.prefix)
    assert served.url.startswith("https://")
    fetch = (
        "import hashlib, ssl; "
        f"pem = ssl.get_server_certificate(('127.0.0.1', {served.port})); "
        "print(hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest())"
    )
    digest = commands.succeed(program=python(fetch), prefix=machine.prefix).strip()
    assert f"Its SHA-256 is {digest}." in served.started.output


@posix_only("BROWSER variable")
def test_the_browser_is_opened_without_the_token_on_its_command_line(commands):
    (script := commands.folder / "browser").write_text('#!/bin/sh\necho "opened $1"\n')
    script.chmod(0o755)
    started = commands.start("ui", "--port", 0, environ={"BROWSER": str(script)})
    with open(started.wait_to_say(r"opened file://(\S+)\s")[1]) as page:  # noqa: PTH123
        assert started.wait_to_say(r"Open (\S+)")[1] in page.read()


def test_a_taken_port_and_a_missing_folder_are_named(commands):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, output = commands.run("ui", "--port", port := taken.getsockname()[1])
    assert (code, f"Cannot serve on 127.0.0.1:{port}" in output) == (1, True)
    assert "'reslts' is neither a folder nor an address" in commands.run("ui", "reslts")[1]
