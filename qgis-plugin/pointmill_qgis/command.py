"""Running the `pointmill` command, with its progress and messages passed on to QGIS."""

import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from qgis.core import QgsProcessingException, QgsProcessingFeedback, QgsSettings

SETTING = "POINTMILL_COMMAND"

# QGIS sets these for its own Python, GDAL and PROJ, which pointmill's must not load.
_OF_QGIS = re.compile(
    "PYTHON(HOME|PATH|IOENCODING)|PROJ_(LIB|DATA)|GDAL_(DATA|DRIVER_PATH)|(DY)?LD_LIBRARY_PATH"
)
_PROGRESS = re.compile(r"([^:]+): (\d+)%, .* left")
_SECONDS_TO_STOP = 30
_REJECTED = 3  # the exit status of a check that fails
_ON_WINDOWS = sys.platform == "win32"
_COMMAND_TOO_LONG = 206  # Windows takes 32,767 characters
# Windows has no SIGTERM, and only a process on the same console can press Ctrl-C there. This runs
# in a process of its own, so that QGIS neither changes its console nor gets the Ctrl-C.
_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
is_ready = kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
sys.exit(not (is_ready and kernel.GenerateConsoleCtrlEvent(0, 0)))
"""
_NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # a console that is hidden


def run(arguments: Sequence[object], feedback: QgsProcessingFeedback) -> bytes:
    """Run a command to its end, and return what it prints."""
    command = [_program(), *map(str, arguments)]
    feedback.pushCommandInfo(subprocess.list2cmdline(command))
    errors: list[str] = []
    with TemporaryFile() as printed, _start(command, printed) as process:
        reader = threading.Thread(target=_relay, args=(process.stderr, feedback, errors))
        reader.start()
        while process.poll() is None and not feedback.isCanceled():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        _stop(process)
        reader.join()
        if feedback.isCanceled():
            raise QgsProcessingException("Cancelled. The files that were finished are kept.")
        if process.returncode == _REJECTED:
            feedback.pushWarning("The delivery fails its specification. The report says why.")
        elif process.returncode:
            ending = f"pointmill ended with status {process.returncode}. See the log."
            raise QgsProcessingException("\n".join(errors) or ending)
        printed.seek(0)
        return printed.read()


def _program() -> str:
    named = QgsSettings().value(f"Processing/Configuration/{SETTING}") or os.environ.get(SETTING)
    named = (named or "").strip().strip('"')  # Windows copies a path with quotes
    # QGIS's launcher replaces the PATH on Windows. pipx and uv install into ~/.local/bin.
    folders = [*os.get_exec_path(), Path.home() / ".local/bin"]
    name = "pointmill.exe" if _ON_WINDOWS else "pointmill"
    # Whole paths, since Windows would look for a bare name in the working folder first.
    usual = [str(Path(folder, name)) for folder in folders if Path(folder).is_absolute()]
    if found := next(filter(None, map(shutil.which, [named] if named else usual)), None):
        return found
    example = r".venv\Scripts\pointmill.exe" if _ON_WINDOWS else ".venv/bin/pointmill"
    raise QgsProcessingException(
        f"The command {named or 'pointmill'} was not found. Install pointmill, and choose its "
        f"command, such as {example}, under Settings, Options, Processing, Providers, pointmill."
    )


def _start(command: list[str], printed: IO[bytes]) -> subprocess.Popen[str]:
    environment = {name: text for name, text in os.environ.items() if not _OF_QGIS.fullmatch(name)}
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=environment | {"POINTMILL_PROGRESS": "often", "PYTHONUTF8": "1"},
            creationflags=_NO_WINDOW,
        )
    except OSError as error:
        is_too_long = getattr(error, "winerror", None) == _COMMAND_TOO_LONG
        remedy = "Give a folder in place of so many layers" if is_too_long else "Install it again"
        cause = f"{command[0]} cannot be started ({error.strerror}). {remedy}."
        raise QgsProcessingException(cause) from error


def _relay(lines: Iterable[str], feedback: QgsProcessingFeedback, errors: list[str]) -> None:
    stage = None
    for line in map(str.strip, lines):
        if progress := _PROGRESS.fullmatch(line):
            if progress[1] != stage:
                feedback.setProgressText(stage := progress[1])
            feedback.setProgress(int(progress[2]))
        elif line.startswith("error: "):
            errors.append(line.removeprefix("error: "))
        elif line.startswith("warning: "):
            feedback.pushWarning(line.removeprefix("warning: "))
        elif line:
            feedback.pushInfo(line)


def _stop(process: subprocess.Popen[str]) -> None:
    """Ask it to stop, so that it removes what is half written. One that has ended is left alone."""
    if process.poll() is None and not (_ON_WINDOWS and _press_ctrl_c(process.pid)):
        process.terminate()
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()


def _press_ctrl_c(pid: int) -> bool:
    """Send Ctrl-C to a process on Windows, and say whether that worked."""
    python = Path(sys.exec_prefix, "python.exe")  # sys.executable is QGIS
    try:
        helper = subprocess.run(
            [python, "-S", "-c", _PRESS_CTRL_C, str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_TO_STOP,
            creationflags=_NO_WINDOW,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return helper.returncode == 0
