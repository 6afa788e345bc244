"""Distributed training: devices, the process group, and the collective operations."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from pointmill.errors import AlreadyReportedError, LostProcessError, PointmillError
from pointmill.loaders.context import Ranks
from pointmill.progress import log
from pointmill.runtime.device import Device, nvidia_gpus
from pointmill.training.launcher import RENDEZVOUS

T = TypeVar("T")

_TIMEOUT = timedelta(hours=2)  # for a rank that is reading; a dead one is noticed at once
_NETWORK_ERRORS = ("gloo", "nccl", "connection")


def torch_device(name: str | torch.device | None, ranks: Ranks | None = None) -> torch.device:
    """The PyTorch device for a name such as `auto` or `cuda:1`.

    With several ranks on a machine, each takes the next GPU after the one that is named.
    """
    device = Device.parse(str(name or "auto"))
    if device.kind == "opencl":
        raise PointmillError(f"PyTorch cannot train on {device}. Use cpu or cuda.")
    if device.kind == "cpu" or (device.kind == "auto" and not torch.cuda.is_available()):
        if device.kind == "auto" and (gpus := nvidia_gpus()) and not (ranks and ranks.rank):
            log.warning(
                "Training on the CPU, because PyTorch %s cannot use the %s. Install a CUDA build "
                "that suits the driver, or give --device cpu.",
                torch.__version__,
                gpus[0],
            )
        return torch.device("cpu")
    index = device.index + (ranks.local_rank if ranks and ranks.size > 1 else 0)
    if index >= torch.cuda.device_count():
        raise PointmillError(
            f"Device cuda:{index} is not there: PyTorch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices. Install a CUDA build, or use --device cpu."
        )
    return torch.device("cuda", index)


@dataclass(frozen=True)
class DistributedContext:
    """One rank's place in a run. For a lone process, every collective does nothing."""

    ranks: Ranks
    device: torch.device

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that writes."""
        return self.ranks.rank == 0

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and give every rank its result or its error.

        A lone process does the work whatever its rank, so work that writes checks `is_main` too.
        """
        if self.ranks.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_main else None
        except PointmillError as error:
            outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1] if self.is_main else AlreadyReportedError(str(outcome[1]))
        return outcome[0]

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """The sum over the ranks."""
        if self.ranks.size == 1:
            return values
        distributed.all_reduce(tensor := torch.tensor(values, device=self.device))
        return tensor.cpu().numpy()

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.ranks.size
        if self.ranks.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def data_parallel(self, network: nn.Module) -> nn.Module:
        """The network, with its gradients averaged over the ranks."""
        if self.ranks.size == 1:
            return network
        ids = [self.device] if self.device.type == "cuda" else None
        return DistributedDataParallel(network, ids)

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Give every rank the BatchNorm statistics of rank 0, since each saw other batches."""
        for buffer in network.buffers() if self.ranks.size > 1 else ():
            distributed.broadcast(buffer, 0)


@contextmanager
def distributed_context(ranks: Ranks, device: torch.device) -> Iterator[DistributedContext]:
    """Join the run's process group for the length of the block.

    The backend is NCCL on GPUs that have it, and otherwise gloo. A process group that the caller
    has made is left as it is.
    """
    threads = torch.get_num_threads()
    # Until this is first called, MKL picks its own number of threads, and so rounds differently.
    torch.set_num_threads(threads)
    if device.type == "cuda":  # or whatever names no device would take memory on the first GPU
        torch.cuda.set_device(device)
    if ranks.size == 1:
        yield DistributedContext(ranks, device)
        return
    level = log.level
    owns_group = not distributed.is_initialized()
    if ranks.rank:
        log.setLevel(max(level, logging.ERROR))
    torch.set_num_threads(ranks.threads)
    try:
        if owns_group:
            backend = (
                "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
            )
            # As a file:// URL, a path with a space in it would not be found.
            rendezvous = os.environ.get(RENDEZVOUS)
            store = distributed.FileStore(rendezvous, ranks.size) if rendezvous else None
            distributed.init_process_group(backend, None, _TIMEOUT, ranks.size, ranks.rank, store)
        yield DistributedContext(ranks, device)
    except RuntimeError as error:
        if not any(word in str(error).lower() for word in _NETWORK_ERRORS):
            raise
        raise LostProcessError(
            f"Rank {ranks.rank} lost contact with the others ({str(error).splitlines()[0]})."
        ) from error
    finally:
        log.setLevel(level)
        torch.set_num_threads(threads)
        if owns_group and distributed.is_initialized():
            distributed.destroy_process_group()
