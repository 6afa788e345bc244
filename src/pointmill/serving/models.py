"""What is served: a segmenter, a detector, or any model on its own tensors."""

import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from pointmill.boxes import Boxes
from pointmill.cloud import PointCloud
from pointmill.config.settings import Settings, Share, validate
from pointmill.detection.checks import ScanCheck
from pointmill.detection.inference import BoxInference
from pointmill.detection.predictor import (
    OpenScan,
    log_scan_assumptions,
    warm_up,
)
from pointmill.detection.scans import scan_of
from pointmill.detection.spec import DetectionSpec
from pointmill.errors import InputError, TooLargeError
from pointmill.formats import open_cloud, write
from pointmill.formats.boxes.plain import as_records
from pointmill.formats.cameras import View, views_of
from pointmill.formats.georeferencing import PROJECTION, find_sidecar
from pointmill.formats.memory import MemoryReader
from pointmill.formats.objects import from_array
from pointmill.formats.scans import open_scan, read_all
from pointmill.formats.schema import WHOLE_FIELDS
from pointmill.formats.source import ReadOptions, Source, log_assumptions
from pointmill.outputs import Output
from pointmill.progress import collecting_warnings, log
from pointmill.runtime import Model
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays, Tensor
from pointmill.segmentation.batch.jobs import Jobs
from pointmill.segmentation.classification import run_and_write
from pointmill.segmentation.classifier import Classifier, simulated_cloud
from pointmill.segmentation.inference import TiledInference
from pointmill.segmentation.options import Options
from pointmill.segmentation.postprocessing import ChunkPrediction, gather_scores
from pointmill.threads import thread_count

Parameters = Mapping[str, Any]
Checkpoint = Callable[[], None]  # raises once the client has gone

MOST_SCAN_POINTS = 10_000_000  # a detector holds its whole scan in memory
MOST_BLOCKS = 25_000  # of a segmenter's raster, at 12 kB each

_MOST_CAMERAS = 16
_XYZ = Tensor("xyz", (None, 3), "float64")
_FIELDS = {*WHOLE_FIELDS, "gps_time", "scan_angle", "scan_angle_rank", "time_lag", "ring"}
_Text = Annotated[str, Field(max_length=2000)]


@dataclass(frozen=True)
class Runtime:
    """How the models of a server are run."""

    engine: str = "auto"
    device: str | None = "auto"
    threads: int | None = None
    trust: bool = False


class ServedModel(ABC):
    """A warm model that threads may share."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    optional_inputs: ClassVar[bool] = False  # all but the first
    always_slow: ClassVar[bool] = True  # whatever the size of a request
    tensor_parameters: ClassVar[Collection[str]] = ()
    file_parameters: ClassVar[Collection[str]] = ()

    @property
    @abstractmethod
    def engine(self) -> str: ...

    @abstractmethod
    def infer(
        self, inputs: Arrays, wanted: Collection[str], parameters: Parameters, check: Checkpoint
    ) -> Arrays:
        """Give the usual outputs, and any others that are `wanted`."""

    def inputs_from(self, array: np.ndarray, parameters: Parameters) -> Arrays:
        """The inputs that one bare array stands for."""
        columns = validate(_Reading, {"columns": parameters.get("columns")}).hints.columns
        cloud = from_array(array, columns)
        if cloud.crs.units:
            raise InputError("Name the columns x, y and z, and give their unit as `units`.")
        return {"xyz": cloud.xyz, **{n: own for n, own in cloud.fields.items() if n in _FIELDS}}

    def require_takes_files(self, parameters: Parameters) -> None:
        """Refuse what would fail, before a file is uploaded for it."""
        raise InputError("This model takes tensors, not point cloud files. Use its route `infer`.")

    def predict_file(self, path: Path, parameters: Parameters, check: Checkpoint) -> Path:
        """Write what `predict` would for a file, into a new folder beside it."""
        raise NotImplementedError


def open_model(path: Path, runtime: Runtime) -> ServedModel:
    """Open a model, compile its kernels, and run it once."""
    artifact = Artifact.open(path)
    task = artifact.bundle.manifest.task if artifact.bundle else None
    if task == SegmenterModel.TASK:
        return SegmenterModel(artifact, runtime)
    return (
        DetectorModel(artifact, runtime)
        if task == DetectionSpec.TASK
        else TensorModel(path, runtime)
    )


class TensorModel(ServedModel):
    always_slow = False

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._model = Model(path, runtime.engine, runtime.device, runtime.threads, runtime.trust)
        self._model.warmup()
        self.inputs, self.outputs = self._model.inputs, self._model.outputs

    @property
    def engine(self) -> str:
        return self._model.engine

    def infer(
        self, inputs: Arrays, wanted: Collection[str], parameters: Parameters, check: Checkpoint
    ) -> Arrays:
        return self._model.run(inputs)

    def inputs_from(self, array: np.ndarray, parameters: Parameters) -> Arrays:
        if len(self.inputs) != 1:
            raise InputError("This model has several inputs. Send them by name, as JSON.")
        name, dtype = self.inputs[0].name, np.dtype(self.inputs[0].dtype)
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        return {name: converted if dtype.kind == "f" or (converted == array).all() else array}


class _Reading(Settings):
    """The parameters for reading a cloud. A CRS is a code, since PROJ's text can name files."""

    units: _Text | None = None
    up: _Text | None = None
    columns: _Text | None = None
    crs: Annotated[str, Field(pattern=r"^(?i:EPSG|ESRI):\d{1,7}(\+\d{1,7})?$")] | None = None

    @property
    def hints(self) -> ReadOptions:
        return ReadOptions.of(self.units, self.columns, up=self.up, crs=self.crs)


class _Segmenting(_Reading):
    keep: _Text | None = None


class _SegmentingFile(_Segmenting):
    confidence: bool = False
    height: bool = False
    normalize: bool = False
    split_vegetation: bool | _Text = Field(default=False, union_mode="left_to_right")
    instances: _Text | None = None
    format: _Text | None = None


class _Detecting(_Reading):
    score_threshold: Share | None = None


class SegmenterModel(ServedModel):
    TASK, optional_inputs = "segmentation", True
    tensor_parameters, file_parameters = _Segmenting.model_fields, _SegmentingFile.model_fields

    def __init__(self, artifact: Artifact, runtime: Runtime) -> None:
        self._classifier = Classifier(
            artifact, Options(runtime.engine, runtime.device, runtime.threads)
        )
        spec = self._classifier.spec
        fields = [name for name in spec.layout.sources if name.isidentifier()]
        self.inputs = [_XYZ, *(Tensor(name, (None,), "float32") for name in fields)]
        self.inputs.append(Tensor("classification", (None,), "uint8"))
        scores = Tensor("scores", (None, len(spec.classes)), "float32")
        self.outputs = [Tensor("labels", (None,), "uint8"), scores]
        self._classifier.warm_up()
        everything = {"units": "m", "up": "z", "instances": ",".join(map(str, spec.scheme.written))}
        everything |= {"height": "1"} if spec.scheme.ground is not None else {}
        with (
            tempfile.TemporaryDirectory(prefix="pointmill-") as folder,
            collecting_warnings(this_thread_only=True, silent=True),
        ):
            write(path := Path(folder, "cloud.laz"), simulated_cloud(spec)[::8])
            for parameters in ({"units": "m", "up": "z"}, everything | {"format": "copc"}):
                self.predict_file(path, parameters, lambda: None)

    @property
    def engine(self) -> str:
        return self._classifier.model.engine

    def infer(
        self, inputs: Arrays, wanted: Collection[str], parameters: Parameters, check: Checkpoint
    ) -> Arrays:
        inference = self._configured(validate(_Segmenting, parameters))
        source = Source(MemoryReader(_cloud_of(inputs)), inference.options.hints)
        inference.check(source)
        chunks: list[ChunkPrediction] = []
        with closing(Jobs(inference, [source])) as jobs:
            work = jobs.job(source.path, lambda _: check()).classify(
                lambda _: check(), "scores" in wanted
            )
            run_and_write(source, work, None, chunks.append)
        outputs = {"labels": np.concatenate([chunk.codes for chunk in chunks])}
        if "scores" in wanted:
            outputs["scores"] = gather_scores(chunks, source.count, len(inference.spec.classes))
        return outputs

    def require_takes_files(self, parameters: Parameters) -> None:
        self._configured(validate(_SegmentingFile, parameters))

    def predict_file(self, path: Path, parameters: Parameters, check: Checkpoint) -> Path:
        inference = self._configured(validate(_SegmentingFile, parameters))
        options = inference.options
        output = options.formatted(
            Output.unrecorded(path.parent / "out" / options.result_name(path))
        )
        source = open_cloud(path, options.hints)
        _read_if_unmeasured(source, check)
        inference.check(source, output)
        log_assumptions(source.assumptions())
        with closing(Jobs(inference, [source])) as jobs:
            work = jobs.job(source.path, lambda _: check()).classify(lambda _: check())
            run_and_write(source, work, output, lambda _: check())
        if find_sidecar(output.path, PROJECTION):
            log.warning(
                "%s has no room for the CRS. Ask for LAS or LAZ to keep it.", output.path.name
            )
        return output.path

    def _configured(self, asked: _Segmenting) -> TiledInference:
        own = asked.model_dump(exclude={*_Reading.model_fields})
        options = Options.of(self._classifier.spec.scheme, asked.hints, **own)
        return self._classifier.with_options(replace(options, most_blocks=MOST_BLOCKS))


class DetectorModel(ServedModel):
    optional_inputs = True
    tensor_parameters = file_parameters = _Detecting.model_fields

    def __init__(self, artifact: Artifact, runtime: Runtime) -> None:
        setup = Setup(Device.parse(runtime.device), thread_count(runtime.threads))
        self._runner = Runner(artifact, runtime.engine, setup)
        self._inference = BoxInference(
            DetectionSpec.of(artifact.require_bundle()), self._runner.run
        )
        self.inputs = [_XYZ, *(Tensor(n, (None,), "float32") for n in ("intensity", "time_lag"))]
        self.outputs = [
            Tensor("boxes", (None, 7), "float64"),
            Tensor("classes", (None,), "object"),
            Tensor("scores", (None,), "float64"),
        ]
        network = self._inference.spec.network
        if network.cameras:
            self.inputs.append(Tensor("images", (None, None, None, 3), "uint8"))
            self.inputs.append(Tensor("projections", (None, 3, 4), "float64"))
        if network.velocity:
            self.outputs.append(Tensor("velocities", (None, 2), "float64"))
        warm_up(self._inference, self._runner)

    @property
    def engine(self) -> str:
        return self._runner.engine

    def infer(
        self, inputs: Arrays, wanted: Collection[str], parameters: Parameters, check: Checkpoint
    ) -> Arrays:
        asked = validate(_Detecting, parameters)
        points, views = dict(inputs), []
        if self._inference.spec.network.cameras:
            images, projections = (
                points.pop(name, np.empty(0)) for name in ("images", "projections")
            )
            if images.shape[:1] != projections.shape[:1] or sum(images.shape[:1]) > _MOST_CAMERAS:
                raise InputError(f"Give up to {_MOST_CAMERAS} images, and as many projections.")
            views = views_of(zip(np.atleast_1d(images), np.atleast_1d(projections), strict=True))
        source = Source(MemoryReader(_cloud_of(points), "the scan"), asked.hints)
        boxes = self._find(source, asked, views)
        outputs = {"boxes": boxes.values, "classes": boxes.names, "scores": boxes.scores}
        moves = self._inference.spec.network.velocity
        return outputs | {"velocities": boxes.velocities} if moves else outputs

    def require_takes_files(self, parameters: Parameters) -> None:
        validate(_Detecting, parameters).hints  # noqa: B018 (raises if one is wrong)

    def predict_file(self, path: Path, parameters: Parameters, check: Checkpoint) -> Path:
        asked = validate(_Detecting, parameters)
        _read_if_unmeasured(source := open_scan(path, asked.hints), check)
        records = as_records(self._find(source, asked))
        text = json.dumps({"input_path": path.name, "boxes": records}, indent=2, ensure_ascii=False)
        (result := path.with_suffix(".json")).write_text(f"{text}\n", "utf-8")
        return result

    def _find(self, source: Source, asked: _Detecting, views: Sequence[View] = ()) -> Boxes:
        if source.count > MOST_SCAN_POINTS:
            raise TooLargeError(
                f"The scan has {source.count:,} points, and a detector takes {MOST_SCAN_POINTS:,}."
            )
        spec, scan = self._inference.spec, scan_of(read_all(source))
        log_scan_assumptions([OpenScan(source.name, source, source.assumptions())])
        ScanCheck(spec, source.hints)(scan, source.name, views)
        least = asked.score_threshold
        return self._inference(
            scan, spec.network.score_threshold if least is None else least, views
        )


def _read_if_unmeasured(source: Source, check: Checkpoint) -> None:
    """Parse a text file now, while a hang-up can stop that. Later reads replay the numbers."""
    if source.reader.count is None:
        for _ in source.reader.chunks(["intensity"], 1):
            check()


def _cloud_of(inputs: Arrays) -> PointCloud:
    xyz = inputs.get("xyz")
    if (
        xyz is None
        or xyz.ndim != 2
        or xyz.shape[1] != 3
        or xyz.dtype.name not in ("float32", "float64")
    ):
        given = "is missing" if xyz is None else f"is {xyz.dtype} in the shape {list(xyz.shape)}"
        raise InputError(f"Input 'xyz' {given}. Give N x 3 of FP64 or FP32, in metres.")
    fields = {name: values for name, values in inputs.items() if name != "xyz"}
    for name, values in fields.items():
        if name not in _FIELDS:
            raise InputError(f"There is no input {name!r}. Use xyz, {', '.join(sorted(_FIELDS))}.")
        if values.shape not in ((len(xyz),), (len(xyz), 1)) or values.dtype.kind == "O":
            raise InputError(
                f"Input {name!r} must have one number for each of the {len(xyz)} points."
            )
    return PointCloud(xyz, {name: values.reshape(-1) for name, values in fields.items()})
