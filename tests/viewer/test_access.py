from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest

import pointmill
from pointmill.formats import write


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("viewer") / "a.las", pointmill.PointCloud(np.eye(3)))
    with pointmill.view(path, port=0, browser=False, wait=False) as own:
        yield own


def ask(viewer, method, path, host="localhost", origin=None, body=None, **headers):
    """`host` is only the header: the socket always goes to the test's own server."""
    with closing(HTTPConnection("127.0.0.1", urlsplit(viewer.address).port)) as own:
        headers |= {"Host": host} | ({"Origin": origin} if origin else {})
        own.request(method, path, body, headers)
        reply = own.getresponse()
        reply.text = reply.read().decode()
        return reply


def secret(viewer):
    return urlsplit(viewer.address).path


@pytest.mark.parametrize("host", ["127.0.0.1:8080", "localhost:9000", "[::1]:9000"])
def test_its_own_page_is_served_at_any_forwarded_port(viewer, host):
    assert "<title>pointmill" in ask(viewer, "GET", secret(viewer), host).text
    assert ask(viewer, "POST", f"{secret(viewer)}state", host, f"http://{host}").status == 200


@pytest.mark.parametrize(
    ("path", "host", "origin"),
    [
        ("/", "127.0.0.1:8080", None),
        ("/" + "a" * 32 + "/", "127.0.0.1:8080", "http://127.0.0.1:8080"),
        (None, "127.0.0.1:8080", "http://other.invalid"),
        (None, "127.0.0.1:8080", "http://127.0.0.1:8081"),
        (None, "127.0.0.1:8080", "null"),
        (None, "other.invalid:8080", "http://other.invalid:8080"),
        (None, "localhost.other.invalid", None),
    ],
)
def test_no_token_another_origin_or_another_host_is_refused(viewer, path, host, origin):
    path = path or secret(viewer)
    assert ask(viewer, "GET", path, host, origin).status == 403
    assert ask(viewer, "POST", f"{path}state", host, origin).status == 403


def test_the_link_for_the_browser_works_once(viewer, monkeypatch):
    monkeypatch.setattr("webbrowser.open", (links := []).append)
    viewer.open_in_browser()
    assert secret(viewer) not in links[0]
    first, second = (ask(viewer, "GET", urlsplit(links[0]).path) for _ in range(2))
    assert (first.headers["Location"], second.status) == (secret(viewer), 403)


def test_bad_requests_get_their_cause(viewer):
    fix = f"{secret(viewer)}fix"
    assert ask(viewer, "POST", fix, **{"Content-Length": str(2**21)}).status == 413
    short = ask(viewer, "POST", fix, body='{"prisms": [{"rings": [[[0, 0]]]}], "code": 2}')
    assert (short.status, "at least 3 items" in short.text) == (400, True)
    whole = ask(
        viewer, "POST", fix, body='{"stroke": {"path": [[0, 0], [1, 0], [0, 1]]}, "code": 2}'
    )
    assert (whole.status, "--fixes FILE" in whole.text) == (400, True)
