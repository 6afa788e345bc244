import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.download import download, read_manifest


@pytest.fixture
def server(tmp_path):
    (home := tmp_path / "site/a/b/raw/c").mkdir(parents=True)
    (home / "one tile.laz").write_bytes(b"points")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def row(file, content=b"points", path="one tile.laz", derived=""):
    place = {"repository": "a/b", "commit": "c", "path": path}
    return {
        "file": file,
        "sha256": hashlib.sha256(content).hexdigest(),
        "derived": derived,
        **place,
    }


def test_only_plain_copies_with_the_right_hash_are_kept(server, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "mine.laz").write_bytes(b"edited")
    rows = [
        row("set/good.laz"),
        row("changed.laz", b"other points"),
        row("gone.laz", path="gone.laz"),
        row("mine.laz"),
        row("cropped.laz", derived="cropped"),
    ]
    assert download(rows, data, server) == {
        "downloaded": 1,
        "failed": 3,
        "derived, so not downloaded": 1,
    }
    files = {path.name: path.read_bytes() for path in data.rglob("*") if path.is_file()}
    assert files == {"good.laz": b"points", "mine.laz": b"edited"}
    assert download(rows[:1], data, server) == {"present": 1}


def test_the_manifest_describes_the_reference_data(shared):
    rows = read_manifest()
    assert all(row["licence"] and (row["derived"] or len(row["commit"]) == 40) for row in rows)
    for row in rows:
        if (path := shared / "data" / row["file"]).exists() or not row["derived"]:
            assert hashlib.sha256(path.read_bytes()).hexdigest() == row["sha256"], path
