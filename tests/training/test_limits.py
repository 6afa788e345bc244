import pytest

BOTH = ["dataloader.batchsize=1000000", "dataloader.batchsize_eval=1000000"]
BOTH += ["dataloader.num_workers=100000", "network.head_width=100000", f"training.seed={2**64}"]
BOTH += [f"training.epochs={10**50}", "quantization.batches=1000000"]
SEGMENTATION = [
    "network.widths=[100000,8,8,8]",
    "network.blocks=[1000000,1,1,1]",
    "network.neighbours=1000",
    "training.crop_cells=1000000",
    "training.crops_per_file=1000000000",
    "training.augmentation.jitter=1e30",
]
DETECTION = [
    "network.widths=[100000,8,8]",
    "network.neck=[100000,8,8]",
    "network.encoder=[100000]",
    "network.blocks=[1000000,1,1]",
    "network.strides=[1000,2,2]",
    "network.output_stride=100000",
    "network.pillar_points=1000000",
    "network.most_boxes=1000000000",
    "training.augmentation.paste=1000000",
]
SIMULATED = "data.train=[{name: Simulated, options: {%s}}]"
PLANNED = ["data.classes={ground: 2, building: 6}", "data.density=4"]
BOXES = ["task=detection", "data.classes=[Car]", "data.shapes={Car: [4,2,2,0]}", "data.ignored=[]"]


@pytest.mark.parametrize(
    ("task", "setting"),
    [("segmentation", own) for own in BOTH + SEGMENTATION] + [("detection", d) for d in DETECTION],
    ids=lambda text: text[:40],
)
def test_a_size_past_its_limit_is_refused_by_name(task, setting, cli, tmp_path):
    status, _, said = cli("train", tmp_path, f"task={task}", setting, "--out", tmp_path / "run")
    assert status == 2
    assert setting.partition("=")[0] in said
    assert "less than" in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*PLANNED, "network.widths=[8192,8192,8192,8192]"], "limit is 500,000,000"),
        ([*PLANNED, "training.crops_per_file=10000000", "data.train.0.weight=99"], "An epoch"),
        ([SIMULATED % "scenes: 1000000000"], "scenes=1000000000"),
        ([SIMULATED % "density: [1, 1000000]"], "density.1=1000000"),
        ([*BOXES, "data.range=[0,0,0,9e9,9e9,1]"], "too many pillars"),
        ([*BOXES, "training.crop=100000"], "a crop may be 2048 pillars wide"),
        ([*BOXES, "network.strides=[64,64,64]"], "multiply to at most 1024"),
        ([*BOXES, "data.range=[0,0,0,9,9,1]", "network.widths=[8192,8192,8192]"], "weights"),
    ],
)
def test_sizes_that_multiply_past_a_limit_are_refused(
    settings, message, cli, small_survey, tmp_path
):
    (config := tmp_path / "a.yaml").write_text(f"data: {{train: [{{path: '{small_survey}'}}]}}")
    status, _, said = cli("train", config, *settings, "--out", tmp_path / "run")
    assert status == 2
    assert message in said
    assert not (tmp_path / "run").exists()
