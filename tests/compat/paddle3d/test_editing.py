import copy
from pathlib import Path

import pytest
import yaml

from pointmill import PointmillError
from pointmill.compat import PP3DConfig


def config(**content):
    made = PP3DConfig()
    made.reset_from_dict(content)
    return made


def test_every_published_file_loads_edits_and_dumps(shared, tmp_path):
    paths = sorted(shared.glob("data/configs/paddle3d/**/*.yml"))
    assert len(paths) > 9
    for path in paths:
        cfg, own = PP3DConfig(path), yaml.safe_load(path.read_bytes())
        assert "_base_" in own or cfg.dict == own
        cfg.update_iters(7)
        cfg.update_batch_size(5, "eval")
        if "lr_scheduler" in cfg:
            cfg.update_learning_rate(3e-5)
        cfg.dump(tmp_path / "c.yml")
        again = PP3DConfig(tmp_path / "c.yml")
        assert again.dict == cfg.dict == yaml.safe_load((tmp_path / "c.yml").read_bytes())
        assert (again.get_epochs_iters(), again.get_batch_size("eval")) == (7, 5)
        assert again.get_learning_rate() == (3e-5 if "lr_scheduler" in cfg else 1e-4)


def test_inheritance(shared):
    cfg = PP3DConfig(shared / "data/configs/paddle3d/configs/smoke/smoke_dla34_no_dcn_kitti.yml")
    assert cfg.train_dataset["type"] == "KittiMonoDataset"
    assert cfg["train_dataset"]["transforms"][1]["type"] == "Gt2SmokeTarget"
    cfg.update({"model": {"head": {"num_classes": 1}}, "optimizer": {"_inherited_": False, "a": 1}})
    assert (cfg.model["head"]["num_channels"], cfg.optimizer) == (256, {"a": 1})


@pytest.mark.parametrize(
    ("schedule", "changed"),
    [
        ({"type": "OneCycle", "lr_max": 1}, {"lr_max": 2}),
        ({"type": "OneCycleWarmupDecayLr", "base_learning_rate": 1}, {"base_learning_rate": 2}),
        ({"type": "StepDecay", "learning_rate": 1}, {"learning_rate": 2}),
        (
            {"type": "LinearWarmup", "learning_rate": {"learning_rate": 1, "gamma": 0.5}},
            {"learning_rate": {"learning_rate": 2, "gamma": 0.5}},
        ),
    ],
)
def test_the_rate_goes_where_its_schedule_reads_it(schedule, changed):
    cfg = config(lr_scheduler=schedule, finetune_config={"lr_scheduler": schedule})
    cfg.update_learning_rate(2)
    assert (cfg.get_learning_rate(), cfg.get_qat_learning_rate()) == (2, 1)
    assert cfg.lr_scheduler == schedule | changed


def test_lengths_clear_each_other_and_null_is_not_set():
    cfg = config(iters=None, epochs=3, batch_size=None, finetune_config={"epochs": 2})
    assert (cfg.get_epochs_iters(), cfg.get_batch_size(), "iters" in cfg) == (3, 1, False)
    cfg.update_iters(9)
    cfg.update_finetune_iters(4)
    assert (cfg.get_epochs_iters(), cfg.get_qat_epochs_iters(), "epochs" in cfg) == (9, 4, False)
    cfg.update_epochs(5)
    assert (cfg.get_epochs_iters(), cfg.get_qat_learning_rate()) == (5, 1.25e-4)


def test_the_other_setters():
    cfg = copy.deepcopy(config(lr_scheduler={"type": "LinearWarmup"}, model={"backbone": {}}))
    cfg.update_warmup_steps(3)
    cfg.update_end_lr(0.5)
    cfg.update_save_dir("out")
    cfg.update_pretrained_weights("a")
    cfg.update_pretrained_weights(Path("b"), is_backbone=True)
    cfg.set_val("c", 1)
    cfg.d = cfg["e"] = 2
    assert cfg.dict == {
        "lr_scheduler": {"type": "LinearWarmup", "warmup_steps": 3, "end_lr": 0.5},
        "model": {"backbone": {"pretrained": "b"}, "pretrained": "a"},
        "save_dir": str(Path.cwd() / "out"),
        **{"c": 1, "d": 2, "e": 2},
    }


def test_items_and_attributes_read_back_what_was_set():
    cfg = config(a=1)
    cfg.dict = {"b": 2}
    cfg["c.d"] = 3
    assert (cfg.dict, cfg["c.d"]) == ({"b": 2, "c.d": 3}, 3)


def test_what_cannot_be_done_is_an_error():
    cfg = config()
    for call in (cfg.get_qat_epochs_iters, cfg.get_qat_learning_rate, cfg.get_epochs_iters):
        with pytest.raises(PointmillError):
            call()
    with pytest.raises(PointmillError, match="no lr_scheduler"):
        cfg.update_learning_rate(1)
    with pytest.raises(ValueError, match="Unknown mode"):
        cfg.get_batch_size("test")
