"""BEVFusion's camera branch (Liu et al., 2023; Liang et al., 2022), with a ResNet from timm."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointmill import extras
from pointmill.detection.config import Cameras
from pointmill.detection.train.backbones import activated, convolution
from pointmill.errors import ConfigError, PointmillError
from pointmill.networks.gathering import gather_or_zero
from pointmill.progress import log

_MEAN, _SPREAD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # of ImageNet's RGB
_LIDAR_TRUST, _LIDAR_REACH = 4.0, 2.0  # the logit that its depth adds, and over how many bins


class CameraFusion(nn.Module):
    """Lifts the features of images onto the lidar's map, and mixes the two.

    Each feature is spread along its ray by a distribution over depth, to which the lidar's own
    depth at that pixel contributes.
    """

    def __init__(self, cameras: Cameras, lidar_width: int) -> None:
        super().__init__()
        self._cameras, self.width = cameras, cameras.fused_width
        self.backbone = _resnet(cameras)
        inner, channels = cameras.neck, self.backbone.feature_info.channels()
        self.lateral = nn.ModuleList(nn.Conv2d(own, inner, 1) for own in channels)
        self.features = nn.Sequential(
            convolution(inner, inner), nn.Conv2d(inner, cameras.width + cameras.depth_bins, 1)
        )
        stacked = cameras.heights * cameras.width
        self.flatten = activated(nn.Conv2d(stacked, 2 * cameras.width, 1, bias=False))
        self.fuser = convolution(lidar_width + 2 * cameras.width, self.width)

    def forward(self, lidar: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        width, bins, images = (
            self._cameras.width,
            self._cameras.depth_bins,
            inputs["images"].float(),
        )
        images = (images - images.new_tensor(_MEAN)) / images.new_tensor(_SPREAD)
        levels = self.backbone(images.permute(0, 3, 1, 2))
        x = self.lateral[-1](levels[-1])
        for number in reversed(range(len(levels) - 1)):
            x = functional.interpolate(x, scale_factor=2.0) + self.lateral[number](levels[number])
        rows = self.features(x).permute(0, 2, 3, 1).flatten(0, 2).float()

        depths, pixels = inputs["depths"][:, None], inputs["pixels"]
        off = (torch.arange(bins, device=rows.device) + 0.5 - depths).abs()
        prior = _LIDAR_TRUST * (1 - off / _LIDAR_REACH).relu() * (depths > 0)
        chances = (rows[:, width:] + prior).softmax(dim=1).reshape(-1, 1)
        weights = gather_or_zero(chances, (pixels * bins + inputs["bins"]).clamp(min=-1))
        lifted = gather_or_zero(rows[:, :width], pixels) * weights
        batch, _, *sides = lidar.shape
        lifted = lifted.reshape(batch, *sides, self._cameras.heights * width).permute(0, 3, 1, 2)
        return self.fuser(torch.cat([lidar, self.flatten(lifted).to(lidar.dtype)], dim=1))

    def load_image_weights(self, source: bool | str) -> None:
        """Take the ResNet's weights from a file or, with `True`, from timm's hub."""
        name = self._cameras.backbone
        if isinstance(source, str) and not Path(source).is_file():
            raise ConfigError(f"{source}: no such file. Give timm's weights for {name}, or true.")
        log.info(
            "Loading the weights of %s from %s", name, "Hugging Face" * (source is True) or source
        )
        given = {} if source is True else {"pretrained_cfg_overlay": {"file": source}}
        try:
            self.backbone.load_state_dict(
                _resnet(self._cameras, pretrained=True, **given).state_dict()
            )
        except Exception as error:  # of the hub, the network or the file
            cause = str(error).partition("\n")[0]
            raise PointmillError(
                f"The weights of {name} cannot be loaded ({cause}). Give training.image_weights "
                "a file of timm's for that network, or leave it out."
            ) from error


def _resnet(cameras: Cameras, **options: Any) -> Any:
    extras.require("cameras", "A detector with cameras")
    import timm

    if not timm.is_model(cameras.backbone):
        known = ", ".join(timm.list_models("resnet[0-9][0-9]"))
        raise ConfigError(f"timm has no network {cameras.backbone}. Use one such as {known}.")
    first, last = (stride.bit_length() - 2 for stride in (cameras.stride, cameras.period))
    levels = tuple(range(first, last + 1))
    return timm.create_model(cameras.backbone, features_only=True, out_indices=levels, **options)
