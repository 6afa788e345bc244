"""A real browser, in which a page may reach nothing but this machine."""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

if TYPE_CHECKING:
    from playwright.sync_api import Browser, Page, Playwright, Route, WebSocketRoute

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_ARGUMENTS = [
    "--use-angle=swiftshader",  # WebGL with no GPU
    "--enable-unsafe-swiftshader",
    # Routing does not see everything, such as a worker's sockets or Chromium's own requests.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
_PREFERENCES = {"webgl.force-enabled": True, "network.dns.disabled": True}


def _is_remote(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme in ("http", "https", "ws", "wss") and parts.hostname not in _LOOPBACK


def pixels_of(picture: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"))


def share_of(pixels: np.ndarray, colour: tuple[int, int, int]) -> float:
    """Of the pixels that have this colour, in any light that relief shading gives it."""
    pixels = pixels.reshape(-1, 3).astype(float)
    light = (pixels @ colour / np.dot(colour, colour)).clip(0.7, 1.2)[:, None]
    return float((np.abs(pixels - (light * colour).clip(0, 255)).max(axis=1) < 12).mean())


def _launch(playwright: Playwright, executable: str) -> Browser:
    if "firefox" not in executable:
        return playwright.chromium.launch(executable_path=executable, args=_ARGUMENTS)
    # This channel drives an unpatched Firefox, which has WebGL only on a display.
    return playwright.firefox.launch(
        executable_path=executable,
        channel="moz-firefox",
        headless=False,
        firefox_user_prefs=_PREFERENCES,
    )


@contextmanager
def open_page(width: int = 1280, height: int = 800) -> Iterator[Page]:
    """Fails at the end of the block if the page threw an error or asked for another host."""
    if sys.platform == "win32":
        pytest.skip("the tests on Windows have no browser")
    name = os.environ.get("POINTMILL_BROWSER", "chromium")
    executable = shutil.which(name)
    assert executable, f"there is no {name} on PATH; on Debian, run: make browser"
    remote: list[str] = []
    errors: list[str] = []

    from playwright.sync_api import sync_playwright  # the tests on Windows go without it

    def refuse(route: Route) -> None:
        remote.append(route.request.url)
        route.abort()

    def refuse_socket(route: WebSocketRoute) -> None:
        remote.append(route.url)
        route.close()

    with (
        sync_playwright() as playwright,
        closing(_launch(playwright, executable)) as browser,
    ):
        context = browser.new_context(viewport={"width": width, "height": height})
        context.route(_is_remote, refuse)
        context.route_web_socket(_is_remote, refuse_socket)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    assert not remote, f"the page asked for other hosts: {remote}"
    assert not errors, f"the page threw errors: {errors}"
