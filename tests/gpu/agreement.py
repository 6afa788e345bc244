import numpy as np

import pointmill


def share_alike(model, cloud, device="cuda:0", engine=None):
    """The share of the points that get the same class on a GPU as on the CPU."""
    ours = pointmill.Predictor(model, device=device, engine=engine)
    assert ours.device == device
    reference = pointmill.Predictor(model, device="cpu")
    return np.mean(next(ours(cloud)).labels == next(reference(cloud)).labels)
