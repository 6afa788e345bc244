import gc
import io
import shutil
import tarfile
from pathlib import Path

import pytest

from pointmill import PointmillError
from pointmill.runtime import Model
from pointmill.runtime.artifact import Artifact


def archive_of(path, *members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content, *link in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            if link:
                member.type, member.linkname = link
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def test_an_archive_may_nest_its_model_beside_sagemakers_scripts(adder, tmp_path):
    members = [
        ("code/inference.py", b"1 / 0"),
        ("a/b/M.ONNX", adder.read_bytes()),
        ("a/b/._M.onnx", b""),
    ]
    assert len(Model(archive_of(tmp_path / "MODEL.TAR.GZ", *members), "onnxruntime").inputs) == 2


def test_a_bundle_in_an_archive_predicts(model, town_file, cli, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "gztar", model.parent, model.name)
    assert cli("predict", archive, town_file, "--out", tmp_path / "out.laz")[0] == 0


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (("../escaped", b"x"), "outside"),
        (("{scratch}/escaped", b"x"), "outside"),
        (("link", b"", tarfile.SYMTYPE, ".."), "a link"),
        (("link", b"", tarfile.LNKTYPE, "../escaped"), "a link"),
        (("zeros", bytes(2001)), "more than the limit"),
    ],
)
def test_an_archive_stays_in_its_folder_and_its_size(member, message, scratch, monkeypatch):
    monkeypatch.setattr("pointmill.runtime.artifact.MOST_BYTES", 2000)
    name, *rest = member
    path = archive_of(scratch.parent / "model.tar.gz", (name.format(scratch=scratch), *rest))
    with pytest.raises(PointmillError, match=message):
        Model(path)
    assert not [path for path in scratch.rglob("*") if not path.is_dir()]


def test_an_unpacked_archive_goes_with_its_model(adder, scratch):
    archive = archive_of(scratch.parent / "model.tgz", ("model.onnx", adder.read_bytes()))
    model = Model(archive, "onnxruntime")
    assert list(scratch.iterdir())
    del model
    gc.collect()
    assert not list(scratch.iterdir())


def test_a_cut_archive_is_named(zoo, tmp_path):
    [whole] = zoo.glob("tf2_savedmodel/*.tar.gz")
    (tmp_path / "model.tar.gz").write_bytes(whole.read_bytes()[:3000])
    with pytest.raises(PointmillError, match=r"model.tar.gz: cannot be unpacked"):
        Model(tmp_path / "model.tar.gz")


def test_the_highest_numbered_version_is_served(adder, tmp_path):
    for version in ("9", "10"):
        shutil.copytree(adder.parent, tmp_path / version)
    assert Artifact.open(tmp_path).folder.name == "10"


def test_weights_stand_for_their_graph_and_must_be_there(colours, tmp_path):
    assert Artifact.open(colours / "inference.pdiparams").forms[0].file.name == "inference.json"
    shutil.copy(colours / "inference.json", tmp_path)
    with pytest.raises(PointmillError, match=r"inference.pdiparams is missing"):
        Model(tmp_path)


def test_what_is_no_model_is_named(zoo, tmp_path):
    (tmp_path / "notes.txt").write_text("x" * 150 + " trained with gbtree")
    for path, message in [
        (tmp_path, "no model of a known format"),
        (tmp_path / "notes.txt", "no model of a known format"),
        (Path("absent.onnx"), "no such model"),
        (zoo / "xgboost", "several models here"),
    ]:
        with pytest.raises(PointmillError, match=message):
            Model(path)
