"""What Windows lacks is taken away here, since the tests do not run on it."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from pointmill.loaders import building
from pointmill.loaders.context import Ranks
from pointmill.training import launcher
from pointmill.training.distributed import distributed_context


@pytest.mark.parametrize("windows", [False, True])
def test_ctrl_c_is_passed_on_only_where_the_console_has_not_done_so(windows, monkeypatch):
    def wait(sentinels):
        if next(first, False):
            raise KeyboardInterrupt
        return sentinels

    first, signalled = iter([True]), []
    monkeypatch.setattr(launcher, "wait", wait)
    monkeypatch.setattr(os, "kill", lambda pid, _: signalled.append(pid))
    if windows:
        monkeypatch.delattr(os, "setpgrp")
    assert launcher._watch([SimpleNamespace(sentinel=1, pid=7, join=lambda: None, exitcode=0)])
    assert signalled == ([] if windows else [7])


def test_loader_workers_outlive_ctrl_c_without_process_groups(monkeypatch):
    handlers = {}
    monkeypatch.delattr(os, "setpgrp")
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    building._leave_process_group(0)
    assert handlers == {signal.SIGINT: signal.SIG_IGN}


@pytest.mark.parametrize(("available", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_there_is_no_nccl(available, backend, monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: available)
    monkeypatch.setattr(distributed, "init_process_group", lambda name, *_: chosen.append(name))
    with distributed_context(Ranks(0, 2, 0, 2), torch.device("cuda", 0)):
        assert chosen == [backend]
