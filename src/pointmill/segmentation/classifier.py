"""A segmentation bundle on its engine, ready for tiled inference."""

import numpy as np

from pointmill.errors import PointmillError
from pointmill.formats.source import Source
from pointmill.runtime.artifact import Artifact
from pointmill.runtime.device import Device
from pointmill.runtime.engines.protocol import Setup
from pointmill.runtime.runner import Runner
from pointmill.runtime.tensors import Arrays, size_of
from pointmill.segmentation.features import OUTPUT, check_graph, feature_widths
from pointmill.segmentation.inference import Options, TiledInference
from pointmill.segmentation.spec import SegmentationSpec
from pointmill.threads import thread_count


class Classifier(TiledInference):
    """Tiled inference with a bundle, on the engine and device that the options name."""

    def __init__(self, artifact: Artifact, options: Options) -> None:
        self.bundle = artifact.require_bundle()
        check_graph(self.bundle, spec := SegmentationSpec.of(self.bundle))
        setup = Setup(Device.parse(options.device), 1, callers=thread_count(options.threads))
        self.model = Runner(artifact, options.engine, setup)
        super().__init__(spec, self.model.run, options)

    def expect(self, points: int) -> None:
        """Announce so many points, so that `auto` can choose an engine for the job.

        Only their own features count, since the voxels that they fill are not yet known.
        """
        self.model.expect(points * feature_widths(self.spec)[0] * np.dtype(np.float32).itemsize)

    def sample(self, source: Source) -> Arrays:
        """The network's inputs for the largest of a cloud's first tiles."""
        largest: list[Arrays] = [{}]

        def record(inputs: Arrays) -> Arrays:
            largest[0] = max(largest[0], inputs, key=size_of)
            return {OUTPUT: np.zeros((len(inputs["points"]), len(self.spec.classes)))}

        self.check(source)
        dry_run = TiledInference(self.spec, record, self.options)
        with dry_run.classify(source, (), lambda _: None) as classification:
            next(classification.predictions, None)
        if not largest[0]:
            raise PointmillError(f"{source.name}: it has no points to classify. Give another file.")
        return largest[0]
