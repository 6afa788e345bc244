"""The boxes of one scan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pointmill.boxes import Boxes
from pointmill.errors import FormatError
from pointmill.formats.boxes.folder import may_label
from pointmill.formats.boxes.kitti import Camera, calibration_of
from pointmill.formats.boxes.plain import as_records, as_table
from pointmill.outputs import Output
from pointmill.pictures.birds_eye import birds_eye
from pointmill.predict.samples import SampleResult
from pointmill.predict.saving import Origin, write_table
from pointmill.predict.targets import PathLike


class DetectionResult(SampleResult):
    """`boxes` has the best first."""

    SUFFIX, FORMS = ".json", (*SampleResult.FORMS, ".txt")

    def __init__(
        self,
        origin: Origin,
        xyz: np.ndarray,
        boxes: Boxes,
        classes: Sequence[str],
        calib: Path | None,
    ) -> None:
        super().__init__(origin)
        self.boxes, self.classes = list(boxes), classes
        self._xyz, self._calib = xyz, calib

    def __repr__(self) -> str:
        return f"DetectionResult({self._origin}, {len(self.boxes)} boxes)"

    def to_dict(self) -> dict[str, Any]:
        return {"input_path": self.input_path, "boxes": as_records(Boxes.gather(self.boxes))}

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """The suffix chooses JSON, CSV, a picture or, with `.txt`, a KITTI label file."""
        if Path(path).suffix.lower() == ".txt":
            return self.save_to_kitti(path, overwrite=overwrite)
        return super().save(path, overwrite=overwrite)

    def save_to_kitti(
        self, save_path: PathLike, calib: PathLike | None = None, *, overwrite: bool = False
    ) -> Path:
        """Those that the camera sees. `calib` is a file, or a folder with one for each scan."""
        scan = self.path or Path(self._origin.stem)
        camera = Camera.read(calibration_of(scan, Path(calib) if calib else self._calib))
        objects = camera.objects(Boxes.gather(self.boxes))
        if Path(save_path).suffix.lower() != ".txt":
            save_path = Path(save_path, f"{self._origin.stem}.txt")
        output = self._output(save_path, [".txt"], overwrite)
        with output.open() as stream:
            stream.write(objects.text().encode())
        return output.path

    def _output(self, path: PathLike, suffixes: Sequence[str], overwrite: bool) -> Output:
        target = super()._output(path, suffixes, overwrite=True).path
        if self.path and may_label(target, self.path):
            raise FormatError(f"{target}: it may hold true boxes. Delete it, or write elsewhere.")
        return super()._output(target, suffixes, overwrite)

    def _picture(self) -> Image.Image:
        return birds_eye(self._xyz, Boxes.gather(self.boxes), self.classes)

    def _write_csv(self, output: Output) -> None:
        write_table(output, as_table(Boxes.gather(self.boxes)))
