"""The connection to a Dask scheduler."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pointmill.errors import PointmillError
from pointmill.progress import log

if TYPE_CHECKING:
    import distributed

_CONNECT_SECONDS = 10


@contextmanager
def connect(address: str) -> Iterator["distributed.Client"]:
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PointmillError(
            f"{address}: no Dask scheduler answers there ({error}). "
            "Give the address that `dask scheduler` prints, or `local`."
        ) from error
    with client:
        if not client.nthreads():
            log.warning("%s has no workers yet; the batch waits for one.", address)
        try:
            yield client
        except CancelledError:
            raise PointmillError(
                f"{address}: the scheduler went away. Run again to do the other files."
            ) from None
