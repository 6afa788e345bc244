"""The second stage of a detector: a small PointNet that corrects a box and judges the result."""

from torch import Tensor, nn

from pointmill.networks.layers import normed
from pointmill.tasks.detection.closeups import CLOSEUP_FEATURES, SETTING_FEATURES

_POINT_WIDTHS, _BOX_WIDTH = (32, 64, 128), 192


class Refiner(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        first, second, last = _POINT_WIDTHS
        settings = SETTING_FEATURES + classes
        self.local = nn.Sequential(
            normed(CLOSEUP_FEATURES, first), nn.ReLU(True), nn.Linear(first, second)
        )
        self.outline = normed(second, second)
        self.setting = nn.Linear(settings, second)
        self.informed = nn.Sequential(nn.ReLU(True), nn.Linear(second, last))
        self.pooled = normed(last, _BOX_WIDTH)
        self.box_setting = nn.Linear(settings, _BOX_WIDTH)
        self.verdict = nn.Sequential(
            nn.ReLU(True), normed(_BOX_WIDTH, _BOX_WIDTH), nn.ReLU(True), nn.Linear(_BOX_WIDTH, 8)
        )

    def forward(self, closeups: Tensor, settings: Tensor) -> Tensor:
        """Each point is looked at twice: alone, then knowing the outline of all."""
        x = self.local(closeups.flatten(0, 1)).unflatten(0, closeups.shape[:2])
        x = x + (self.outline(_over_points(x)) + self.setting(settings))[:, None]
        return self.verdict(
            self.pooled(_over_points(self.informed(x))) + self.box_setting(settings)
        )


def _over_points(x: Tensor) -> Tensor:
    """With the winners kept, the gradient is much quicker; without, the exported graph is."""
    return x.max(dim=1).values if x.requires_grad else x.amax(dim=1)
