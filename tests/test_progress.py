import logging
from types import SimpleNamespace

from pointmill import progress


def test_the_time_left_leaves_out_the_time_spent_compiling(monkeypatch, caplog):
    now = [1000.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with caplog.at_level(logging.INFO, "pointmill"), progress.meter("Work", 100) as bar:
        with progress.setting_up(), progress.setting_up():
            now[0] += 300
        now[0] += 20
        bar.advance(25)
    assert caplog.messages == ["Work: 25%, 0:01:00 left"]
