"""Who may reach the page."""

import hashlib
import http.client
import socket
import ssl

import psutil
import pytest

from corral.ui import guard
from tests.support.browser import Served
from tests.support.network import Namespace, can_isolate, make_certificates
from tests.support.processes import python

pytestmark = pytest.mark.slow

SOCKET = "/_nicegui_ws/socket.io/?EIO=4&transport=websocket"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@pytest.fixture(scope="module")
def served(site_commands):
    return Served(site_commands)


def get(served, path, headers=None, connection_type=http.client.HTTPConnection, **options):
    connection = connection_type("127.0.0.1", served.port, **options)
    connection.request("GET", path, headers=headers or {})
    response = connection.getresponse()
    text = response.read().decode() if response.status != 101 else ""
    connection.close()
    return response.status, response.headers, text


def sign_in(served):
    """Return the page's secret path, and the header with its cookie."""
    headers = get(served, f"/?token={served.token}")[1]
    return headers["location"].rstrip("/"), {"Cookie": headers["set-cookie"].partition(";")[0]}


@pytest.mark.parametrize(
    "path", ["/", "/run?name=a", "/?token=wrong", "/?token=%FF", "/favicon.ico", "/nothing"]
)
def test_a_request_without_the_token_is_told_where_the_url_is(served, path):
    status, headers, text = get(served, path)
    assert (status, "set-cookie" in headers) == (401, False)
    assert "`corral ui` printed" in text


def test_the_token_becomes_a_cookie_that_scripts_cannot_read(served):
    assert "HttpOnly" in get(served, f"/?token={served.token}")[1]["set-cookie"]
    prefix, cookie = sign_in(served)
    status, headers, text = get(served, f"{prefix}/compare", cookie)
    assert status == 200
    assert "default-src 'self'" in headers["content-security-policy"]
    assert served.token not in text + prefix + cookie["Cookie"]


def test_neither_the_cookie_nor_the_path_opens_the_page_alone(served):
    prefix, cookie = sign_in(served)
    status, headers, text = get(served, "/", cookie)
    assert (status, prefix[1:] in f"{headers}{text}") == (401, False)
    assert get(served, f"{prefix}/")[0] == 401


def test_signing_in_keeps_the_view_and_stays_on_the_page(served):
    prefix, _ = sign_in(served)
    for path, view in {
        "/run?name=a%26b&": "/run?name=a%26b",
        "//game.example?": "/game.example",
    }.items():
        assert get(served, f"{path}token={served.token}")[1]["location"] == prefix + view


def test_signing_in_removes_the_cookie_in_which_an_earlier_release_kept_the_token(served):
    name = f"corral-{hashlib.sha256(served.token.encode()).hexdigest()[:8]}"
    old = {"Cookie": f"{name}={served.token}"}
    assert get(served, "/", old)[0] == 401
    cookies = get(served, f"/?token={served.token}", old)[1].get_all("set-cookie")
    assert any(each.startswith(name) and "Max-Age=0; Path=/;" in each for each in cookies)


def test_a_missing_page_prints_no_token(served):
    get(served, f"/nothing?token={served.token}")
    assert served.started.output.count(served.token) == 1
    prefix, cookie = sign_in(served)
    status, _, text = get(served, f"{prefix}/token={served.token}", cookie)
    assert (status, served.token in text) == (404, False)
    assert served.started.output.count(served.token) == 1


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
    prefix, cookie = sign_in(served)
    assert get(served, f"{prefix}/", cookie | foreign)[0] == 403
    assert get(served, prefix + SOCKET, cookie | UPGRADE | foreign)[0] == 403


def test_the_socket_needs_the_token(served):
    prefix, cookie = sign_in(served)
    assert get(served, prefix + SOCKET, UPGRADE)[0] == 403
    assert get(served, SOCKET, cookie | UPGRADE)[0] == 403
    assert get(served, prefix + SOCKET, cookie | UPGRADE | {"Origin": served.base})[0] == 101


def test_it_listens_only_on_loopback_leaves_no_file_and_ends_on_ctrl_c(commands):
    served = Served(commands)
    process = psutil.Process(served.started.process.pid)
    family = [*process.children(), process]
    sockets = (each for p in family for each in p.net_connections())
    listening = [each.laddr for each in sockets if each.laddr and not each.raddr]
    assert listening == [("127.0.0.1", served.port)]
    prefix, cookie = sign_in(served)
    assert get(served, f"{prefix}/", cookie)[0] == 200
    served.started.press_ctrl_c()
    assert served.started.finish() == 0
    assert "Traceback" not in served.started.output
    assert [path.name for path in commands.folder.iterdir()] == ["output-1.log"]
    again = Served(commands)
    assert again.token == served.token
    assert get(again, f"{prefix}/", cookie)[0] == 200, "bookmarks go on working"


def test_it_serves_with_the_users_own_certificate(commands):
    make_certificates(commands.folder, "127.0.0.1")
    served = Served(commands, "--tls-cert", "cert.pem", "--tls-key", "key.pem")
    context = ssl.create_default_context(cafile=commands.folder / "ca.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    path = f"/?token={served.token}"
    status, headers, _ = get(served, path, None, http.client.HTTPSConnection, context=context)
    assert (status, "Secure" in headers["set-cookie"]) == (303, True)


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


def test_a_code_that_is_not_used_soon_expires():
    code = guard.SingleUseCode()
    assert not code.redeem("")
    assert code.redeem(code.issue())
    short_lived = guard.SingleUseCode(life_s=0.0)
    assert not short_lived.redeem(short_lived.issue())


def test_a_taken_port_and_a_missing_folder_are_named(commands):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, output = commands.run("ui", "--port", port)
    assert code == 1
    assert f"Cannot serve on 127.0.0.1:{port}" in output
    assert "'reslts' is neither a folder nor an address" in commands.run("ui", "reslts")[1]
