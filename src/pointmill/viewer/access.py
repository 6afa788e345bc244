"""A viser server that answers only its own page, at an address with a secret token.

viser has no access control, and listens from the moment it is made. So its call to `websockets`
is intercepted, and gets a check that every request passes first.
"""

import io
import re
import secrets
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from http import HTTPStatus
from typing import Any
from unittest.mock import patch

import viser
import websockets.asyncio.server
from websockets.asyncio.server import ServerConnection
from websockets.http11 import Request, Response

from pointmill.errors import PointmillError

_LOOPBACK = "127.0.0.1"
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # ssh may forward any port
_UNBINDABLE = "\0"  # viser's host, so that a call which is not intercepted opens no socket
_START_SECONDS = 60.0


class PrivateServer:
    """A viser server on the loopback address, at `port` or the next free one, until closed."""

    def __init__(self, port: int) -> None:
        self._token, self._tickets = secrets.token_urlsafe(24), set[str]()
        self._serve, self._is_guarded = websockets.asyncio.server.serve, False
        self.viser = self._start(port)
        try:
            # It would open a tunnel to viser's public server. No client has the token yet.
            self.viser._websock_server.unregister_handler(viser._messages.ShareUrlRequest)
        except (AttributeError, AssertionError, KeyError, TypeError) as error:
            self.close()
            raise _unsupported() from error
        self._root = f"http://{_LOOPBACK}:{self.viser.get_port()}"
        self.address = f"{self._root}/{self._token}/"

    def single_use_address(self) -> str:
        """An address that redirects to `address` once, for a command line that others can read."""
        self._tickets.add(ticket := secrets.token_urlsafe(24))
        return f"{self._root}/{ticket}/"

    def close(self) -> None:
        with redirect_stdout(io.StringIO()):
            self.viser.stop()

    def _start(self, port: int) -> viser.ViserServer:
        """Start viser in a thread, because it waits for ever for a server that fails to listen."""
        started: list[viser.ViserServer] = []

        def start() -> None:
            started.append(viser.ViserServer(_UNBINDABLE, port, label="pointmill", verbose=False))

        with (
            patch.object(websockets.asyncio.server, "serve", self._guarded_serve),
            redirect_stdout(io.StringIO()),  # viser's banner
        ):
            (thread := threading.Thread(target=start, daemon=True)).start()
            thread.join(_START_SECONDS)
            if started and self._is_guarded:
                return started[0]
            for server in started:
                server.stop()
        raise _unsupported()

    def _guarded_serve(
        self,
        handler: Any,
        host: str,
        port: int,
        *,
        process_request: Callable[..., Any],
        **rest: Any,
    ) -> Any:
        def check(connection: ServerConnection, request: Request) -> Any:
            return self._intercept(connection, request) or process_request(connection, request)

        self._is_guarded = True
        return self._serve(handler, _LOOPBACK, port, process_request=check, **rest)

    def _intercept(self, connection: ServerConnection, request: Request) -> Response | None:
        """Refuse or redirect a request; or return None, with the token taken off its path."""
        if not _is_from_own_page(request):
            return connection.respond(HTTPStatus.FORBIDDEN, "Other hosts and pages are refused.\n")
        token, _, rest = request.path.partition("?")[0].removeprefix("/").partition("/")
        if token.isascii() and secrets.compare_digest(token, self._token):
            request.path = f"/{rest}"
            return None
        if token in self._tickets:
            self._tickets.remove(token)
            redirect = connection.respond(HTTPStatus.SEE_OTHER, "")
            redirect.headers["Location"] = f"/{self._token}/"
            return redirect
        return connection.respond(
            HTTPStatus.FORBIDDEN, "Open the whole address that pointmill view printed.\n"
        )


def _is_from_own_page(request: Request) -> bool:
    """Whether `Host` and `Origin` are this server's, which stops other sites and DNS rebinding."""
    hosts, origins = (request.headers.get_all(name) for name in ("Host", "Origin"))
    if len(hosts) != 1 or not _LOCAL_HOST.fullmatch(hosts[0]):
        return False
    return origins in ([], [f"http://{hosts[0]}"])


def _unsupported() -> PointmillError:
    return PointmillError(
        f"viser {viser.__version__} did not start a server that pointmill can keep private, so "
        "nothing is shown. Install viser 1.1, or upgrade pointmill."
    )
