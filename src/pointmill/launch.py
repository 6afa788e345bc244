"""Running one job in several processes on this machine, as torchrun would."""

import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from pointmill.errors import AlreadyReportedError, LostProcessError, PointmillError

RENDEZVOUS = "POINTMILL_RENDEZVOUS"  # tells the processes where to find each other

_GRACE_SECONDS = 3  # for the others to say what they saw, after one has failed


def launch(job: Callable[[], object], count: int) -> None:
    """Raises what the job raised. Ctrl-C is passed on, and one failure ends all."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    with tempfile.TemporaryDirectory(prefix="pointmill-") as folder:
        meeting = Path(folder, "rendezvous").as_uri()
        processes = [
            context.Process(target=_serve, args=(job, rank, count, meeting, sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process in processes:
                process.start()
            interrupted = _watch(list(processes))
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()

    errors = [receiver.recv() for receiver, _ in pipes if receiver.poll()]
    for error in errors:
        if not isinstance(error, AlreadyReportedError | LostProcessError):
            raise error
    if interrupted:
        raise KeyboardInterrupt
    for rank, code in sorted(enumerate(codes), key=lambda pair: pair[1] == 2):
        if code:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
            raise LostProcessError(
                f"Process {rank} of {count} {how}, so the run has ended. If memory ran out, use "
                "fewer processes. Add --resume to go on from the last checkpoint."
            )


def _watch(running: list[BaseProcess]) -> bool:
    """Wait until all have ended, or one has failed. Returns whether Ctrl-C was pressed."""
    interrupted = False
    while running:
        try:
            ended = wait([process.sentinel for process in running])
        except KeyboardInterrupt:
            interrupted = True
            for process in running:
                with suppress(ProcessLookupError):
                    os.kill(process.pid or os.getpid(), signal.SIGINT)
            continue
        for process in [process for process in running if process.sentinel in ended]:
            process.join()
            running.remove(process)
            if process.exitcode:
                for other in running:
                    other.join(_GRACE_SECONDS / len(running))
                return interrupted
    return interrupted


def _serve(job: Callable[[], object], rank: int, count: int, meeting: str, out: Connection) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # or a terminal's Ctrl-C would come twice
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update({"LOCAL_WORLD_SIZE": str(count), RENDEZVOUS: meeting})
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):  # opens no port to the network
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    try:
        job()
    except KeyboardInterrupt as interrupt:
        out.send(interrupt)
    except PointmillError as error:
        out.send(error)
        raise SystemExit(2) from None


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
