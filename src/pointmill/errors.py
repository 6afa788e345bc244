"""The exceptions for expected failures. A message names the file, the cause and the remedy."""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path


class PointmillError(Exception):
    """A wrong call or bad input, as opposed to a fault in pointmill."""

    exit_status = 2


class FormatError(PointmillError):
    """A point cloud file that cannot be read or written as asked."""


class LabelError(FormatError):
    """A label field that is missing, or that holds something other than class codes."""


class AssumptionError(FormatError):
    """A file whose units or axes are in doubt, until an option settles them."""


class ModelError(PointmillError):
    """A model or checkpoint that is missing, damaged or cannot run here."""


class InputError(PointmillError, ValueError):
    """An array, image or table that does not fit the model."""


class TooLargeError(InputError):
    """An input that is past a stated limit."""


class NetworkError(PointmillError):
    """A file on a server that cannot be fetched, or that has changed there."""


class NoSpaceError(PointmillError):
    """A disk that has too little room for the work."""


class ConfigError(PointmillError, ValueError):
    """A config that lacks what a call needs, or a value that it cannot take."""


class UnknownNameError(PointmillError, LookupError):
    """A name that no registry has."""


class OverwriteError(PointmillError):
    """An output that would replace something which pointmill did not write, or which was edited."""


class LostProcessError(PointmillError):
    """One of the processes of a run has died, through no fault of the call or its input."""

    exit_status = 1


class AlreadyReportedError(PointmillError):
    """Raised after its message has been logged, so the command line does not repeat it."""


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@contextmanager
def explaining_os_errors(path: Path, action: str, remedy: str) -> Iterator[None]:
    """Report a refusal by the file system as `path: cannot <action> (<cause>). <remedy>`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        kind = NoSpaceError if is_disk_full(error) else PointmillError
        raise kind(f"{path}: cannot {action} ({cause}). {remedy}") from error


def reading_path(path: Path) -> AbstractContextManager[None]:
    """Report an `OSError` in the block as a failure to read `path`."""
    return explaining_os_errors(path, "be read", "Check the path and its permissions.")
