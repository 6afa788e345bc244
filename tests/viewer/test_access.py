import socket
import threading
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import urlsplit

import msgspec
import psutil
import pytest
import viser
import websockets.asyncio.server
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from pointmill import PointmillError
from pointmill.viewer.access import PrivateServer
from tests.processes import wait_for


@pytest.fixture(scope="module", autouse=True)
def tunnel():
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("viser._viser.ViserTunnel", stub := Mock(side_effect=RuntimeError))
        yield stub


@pytest.fixture(scope="module")
def server(tunnel):
    with closing(PrivateServer(0)) as own:
        yield own


def websocket(server, path, host, origin=None):
    """`host` is only the header: the socket always goes to the test's own server."""
    own = socket.create_connection(("127.0.0.1", server.viser.get_port()))
    protocols = [f"viser-v{viser.__version__}"]
    return connect(f"ws://{host}{path}", sock=own, origin=origin, subprotocols=protocols)


def get(server, path, host, origin=None):
    with closing(HTTPConnection("127.0.0.1", server.viser.get_port())) as own:
        own.request("GET", path, headers={"Host": host} | ({"Origin": origin} if origin else {}))
        (reply := own.getresponse()).read()
        return reply


def secret(server):
    return urlsplit(server.address).path


@pytest.mark.parametrize("host", ["127.0.0.1:8080", "localhost:9000", "[::1]:9000"])
def test_its_own_page_is_served_at_any_forwarded_port(server, host):
    assert get(server, secret(server), host).status == 200
    with websocket(server, secret(server).rstrip("/"), host, f"http://{host}") as own:
        assert own.recv(30)


@pytest.mark.parametrize(
    ("path", "host", "origin"),
    [
        ("/", "127.0.0.1:8080", None),
        ("/index.html", "127.0.0.1:8080", "http://127.0.0.1:8080"),
        ("/" + "a" * 32, "127.0.0.1:8080", "http://127.0.0.1:8080"),
        (None, "127.0.0.1:8080", "http://other.invalid"),
        (None, "127.0.0.1:8080", "http://127.0.0.1:8081"),
        (None, "127.0.0.1:8080", "null"),
        (None, "other.invalid:8080", "http://other.invalid:8080"),
        (None, "localhost.other.invalid", None),
    ],
)
def test_no_token_another_origin_or_another_host_is_refused(server, path, host, origin):
    request = server, path or secret(server), host, origin
    assert get(*request).status == 403
    with pytest.raises(InvalidStatus, match="403"):
        websocket(*request)


def test_the_link_for_the_browser_works_once(server):
    link = server.single_use_address()
    assert secret(server) not in link
    first, second = (get(server, urlsplit(link).path, "localhost") for _ in range(2))
    assert (first.headers["Location"], second.status) == (secret(server), 403)


def test_a_share_request_finds_no_handler(server, tunnel, monkeypatch):
    monkeypatch.setattr(server.viser, "_thread_executor", pool := Mock())
    handled, inner = threading.Event(), server.viser._websock_server
    inner.register_handler(viser._messages.ShareUrlRequest, lambda *_: handled.set())  # runs last
    with websocket(server, secret(server), "localhost") as own:
        own.send(msgspec.msgpack.encode({"type": "ShareUrlRequest"}))
        assert handled.wait(30)
    assert not pool.submit.called
    assert not tunnel.called


def listening():
    return {s.laddr for s in psutil.Process().net_connections() if s.status == "LISTEN"}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_viser_that_goes_round_the_guard_cannot_listen(monkeypatch):
    early = SimpleNamespace(serve=Mock(wraps=websockets.asyncio.server.serve))
    module = SimpleNamespace(asyncio=SimpleNamespace(server=early))
    monkeypatch.setattr("viser.infra._infra.websockets", module)
    monkeypatch.setattr("pointmill.viewer.access._START_SECONDS", 0.1)
    before, threads = listening(), set(threading.enumerate())
    with pytest.raises(PointmillError, match="can keep private"):
        PrivateServer(0)
    wait_for(lambda: early.serve.called, 30)
    wait_for(lambda: len(set(threading.enumerate()) - threads) == 1, 30)  # its server's has died
    assert listening() == before


def test_a_viser_whose_share_handler_cannot_be_removed_is_stopped(monkeypatch):
    monkeypatch.delattr("viser.infra.WebsockMessageHandler.unregister_handler")
    before = listening()
    with pytest.raises(PointmillError, match="can keep private"):
        PrivateServer(0)
    wait_for(lambda: listening() == before, 30)
