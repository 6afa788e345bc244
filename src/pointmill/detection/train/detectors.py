"""The detectors: their heads, their second stage, and what those learn."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointmill.detection.box_coder import IGNORED, Centres
from pointmill.detection.config import DETECTORS
from pointmill.detection.features import MAPS, point_features
from pointmill.detection.inference import coder_of
from pointmill.detection.roi import (
    CLOSEUP_FEATURES,
    CORRECTIONS,
    DRIFT_FEATURES,
    SETTING_FEATURES,
    UNITS,
)
from pointmill.detection.spec import DetectionSpec
from pointmill.detection.train.backbones import BevBackbone, DetectorConfig, convolution
from pointmill.detection.train.fusion import CameraFusion
from pointmill.errors import PointmillError
from pointmill.networks.layers import normed
from pointmill.networks.network import TaskNetwork, further_discrepancy
from pointmill.networks.plug_in import build_registered, output_names, run_plug_in

_RARE = -4.6  # the logit at which scores start, since nearly every cell is empty
_POINT_WIDTHS, _BOX_WIDTH = (32, 64, 128), 192


class Refiner(nn.Module):
    """The second stage, which corrects and scores a box from the points around it."""

    def __init__(self, classes: int, moves: bool) -> None:
        super().__init__()
        first, second, last = _POINT_WIDTHS
        settings = SETTING_FEATURES + classes + DRIFT_FEATURES * moves
        self.local = nn.Sequential(
            normed(CLOSEUP_FEATURES + moves, first),
            nn.ReLU(True),
            nn.Linear(first, second),
        )
        self.outline = normed(second, second)
        self.setting = nn.Linear(settings, second)
        self.informed = nn.Sequential(nn.ReLU(True), nn.Linear(second, last))
        self.pooled = normed(last, _BOX_WIDTH)
        self.box_setting = nn.Linear(settings, _BOX_WIDTH)
        self.verdict = nn.Sequential(
            nn.ReLU(True),
            normed(_BOX_WIDTH, _BOX_WIDTH),
            nn.ReLU(True),
            nn.Linear(_BOX_WIDTH, 8 + 2 * moves),
        )

    def forward(self, closeups: Tensor, settings: Tensor) -> Tensor:
        """Look at each point twice: alone, then knowing the outline of all."""
        x = self.local(closeups.flatten(0, 1)).unflatten(0, closeups.shape[:2])
        x = x + (self.outline(_over_points(x)) + self.setting(settings))[:, None]
        return self.verdict(
            self.pooled(_over_points(self.informed(x))) + self.box_setting(settings)
        )


def _over_points(x: Tensor) -> Tensor:
    """The maximum over each box's points.

    With the winners kept, the gradient is much quicker; without, the exported graph is.
    """
    return x.max(dim=1).values if x.requires_grad else x.amax(dim=1)


class BoxHead(nn.Module):
    """Turns a map of features at the head's stride into the maps of scores and boxes."""

    def __init__(self, cfg: DetectorConfig, width: int) -> None:
        super().__init__()
        size, inner = cfg.network, cfg.network.head_width or width
        self.shared = convolution(width, inner) if size.head_width else nn.Identity()
        lasts = [nn.Conv2d(inner, part, 3, padding=1) for part in cfg.parts if size.branches]
        branches = [nn.Sequential(convolution(inner, inner), last) for last in lasts]
        lasts, scores = lasts or [nn.Conv2d(inner, cfg.channels, 1)], cfg.scores
        self.head = nn.ModuleList(branches or lasts)
        for last in lasts:
            assert last.bias is not None
            nn.init.normal_(last.weight, std=0.01)
            last.bias.data.zero_()[:scores] = _RARE
            scores = max(scores - last.out_channels, 0)

    def forward(self, features: Tensor) -> Tensor:
        return _maps(self.shared(features), self.head)


def _maps(features: Tensor, branches: nn.ModuleList) -> Tensor:
    return torch.cat([branch(features) for branch in branches], dim=1)


class BoxDetector(TaskNetwork):
    """A backbone and a dense head, or a plug-in for both, and an optional second stage."""

    spec: DetectionSpec

    def __init__(self, spec: DetectionSpec) -> None:
        super().__init__(spec)
        size, self.coding = spec.network, coder_of(spec)
        sizes = len(spec.classes), point_features(spec), spec.stack_depth, self.coding.scores
        cfg = DetectorConfig(size, *sizes, tuple(self.coding.parts))
        self.side_multiples = {"canvas": size.period // size.canvas_stride}
        self.side_multiples |= {"images": size.cameras.period} if size.cameras else {}
        self.is_plug_in, self.outputs = size.name not in DETECTORS, (MAPS,)
        self.box_weight = 1.0 if size.coding == "centres" else 2.0
        if self.is_plug_in:
            self.module = build_registered(size.name, cfg, size.options)
            self.outputs = output_names(self.module, MAPS)
        else:
            self.backbone = BevBackbone(cfg)
            self.fusion = CameraFusion(size.cameras, self.backbone.width) if size.cameras else None
            head = BoxHead(cfg, (self.fusion or self.backbone).width)
            self.shared, self.head = head.shared, head.head  # under the names that files have
        self.refiner = Refiner(len(spec.classes), bool(size.velocity)) if size.refinements else None
        self.outputs += (CORRECTIONS,) * bool(self.refiner)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                layer.to(memory_format=torch.channels_last)

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        if self.is_plug_in:
            first = self._of_plug_in(inputs)
        else:
            features = self.backbone(inputs)
            features = self.fusion(features, inputs) if self.fusion else features
            first = (_maps(self.shared(features), self.head),)
        if self.refiner is None or "closeups" not in inputs:
            return first
        return *first, self.refiner(inputs["closeups"], inputs["settings"])

    def class_layers(self) -> tuple[str, ...]:
        """How the names of the weights begin that belong to the classes."""
        heads = [f"{n}.head." for n, own in self.named_modules() if isinstance(own, BoxHead)]
        lasts = [
            f"{name}."
            for name, own in self.named_modules()
            if isinstance(own, nn.Conv2d) and own.out_channels == sum(self.coding.parts)
        ]
        first = (heads or lasts[-1:]) if self.is_plug_in else ["head."]
        return *first, "refiner.setting.", "refiner.box_setting."

    def losses(self, maps: Tensor, targets: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The score loss and the box loss, per object. `targets` are a batch's `Targets`."""
        cells, count = maps.float().permute(0, 2, 3, 1).flatten(0, 2), self.coding.scores
        codes = cells[:, count:].reshape(-1, self.coding.width)[targets["rows"]]
        has_centres = isinstance(self.coding, Centres)
        score_loss = _heat_loss if has_centres else _anchor_loss
        box_loss = self._centre_loss if has_centres else _correction_loss
        wanted, weights = targets["scores"], targets["weights"]
        scores = score_loss(cells[:, :count], wanted.clamp(0)) * (wanted != IGNORED)
        boxes = box_loss(codes, where_known(targets["codes"], codes)) * weights
        return scores.sum() / weights.sum().clamp(1), boxes.sum() / weights.sum().clamp(1)

    def discrepancy(self, predicted: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> Tensor:
        """The distance between two outputs, per expected object. A box counts by its score."""
        count, width = self.coding.scores, self.coding.width
        new, old = (
            maps[0].float().permute(0, 2, 3, 1).flatten(0, 2) for maps in (predicted, expected)
        )
        each = count if isinstance(self.coding, Centres) else count // self.coding.boxes
        confident = old[:, :count].sigmoid().reshape(-1, each).amax(dim=1) ** 2
        confident = confident.repeat_interleave(self.coding.boxes * each // count)
        shifts = (new - old)[:, count:].reshape(-1, width).square() @ new.new_tensor(
            self.coding.int8_weights
        )
        total = (
            _divergence(new[:, :count], old[:, :count]).sum() / count + (shifts * confident).sum()
        )
        total = total / confident.sum().clamp(1)
        first = len(self.outputs) - bool(self.refiner)
        total = total + further_discrepancy(predicted[1:first], expected[1:first])
        for new, old in zip(predicted[first:], expected[first:], strict=True):
            shifts = ((new - old)[:, :7].float() * new.new_tensor(UNITS)).square().sum(dim=1)
            shifts = shifts + (new - old)[:, 8:].float().square().sum(dim=1) / 16
            total = total + (4 * shifts + _divergence(new[:, 7].float(), old[:, 7].float())).mean()
        return total

    def _of_plug_in(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        outputs = run_plug_in(self.module, inputs, output_names(self.module, MAPS))
        (batch, *sides), size = inputs["canvas"].shape, self.spec.network
        sides = [side * size.canvas_stride // size.output_stride for side in sides]
        wanted, maps = (batch, sum(self.coding.parts), *sides), outputs[0]
        if not isinstance(maps, Tensor) or maps.shape != wanted:
            given = tuple(maps.shape) if isinstance(maps, Tensor) else type(maps).__name__
            raise PointmillError(
                f"{size.name} must return `cfg.channels` maps at network.output_stride, which is "
                f"{wanted} here, not {given}. BoxHead turns features into those."
            )
        return outputs

    def _centre_loss(self, codes: Tensor, wanted: Tensor) -> Tensor:
        weights = codes.new_tensor(cast(Centres, self.coding).loss_weights)
        errors = (codes - wanted).abs()
        if self.spec.network.velocity:
            errors = torch.cat([errors[:, :-2], _velocity_loss(errors[:, -2:])], dim=1)
        return (errors * weights).sum(dim=1)


def where_known(wanted: Tensor, given: Tensor) -> Tensor:
    """The targets, with what was given in place of any that is unknown, at no cost."""
    return torch.where(wanted.isnan(), given.detach(), wanted)


def _heat_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    """CornerNet's focal loss, which spares the cells near a peak."""
    return _focal(logits, wanted == 1) * torch.where(wanted == 1, 1, (1 - wanted) ** 4)


def _anchor_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    return _focal(logits, wanted == 1) * torch.where(wanted == 1, 0.25, 0.75)


def _correction_loss(codes: Tensor, wanted: Tensor) -> Tensor:
    """Smooth L1. The yaw's sine does not mind a half turn, which the last channel settles."""
    errors = codes[:, :7] - wanted[:, :7]
    errors = torch.cat([errors[:, :6], errors[:, 6:].sin()], dim=1)
    fit = functional.smooth_l1_loss(errors, 0 * errors.detach(), reduction="none", beta=1 / 9)
    velocity = _velocity_loss((codes - wanted)[:, 8:]).sum(dim=1)
    return fit.sum(dim=1) + velocity / 2 + 0.1 * _entropy(codes[:, 7], wanted[:, 7])


def _velocity_loss(errors: Tensor) -> Tensor:
    """Squared near zero. With plain L1, the many objects at rest hold every velocity at zero."""
    return functional.smooth_l1_loss(errors, 0 * errors.detach(), reduction="none", beta=0.5)


def _focal(logits: Tensor, present: Tensor) -> Tensor:
    return _entropy(logits, present.float()) * (logits.sigmoid() - present.float()) ** 2


def _divergence(predicted: Tensor, expected: Tensor) -> Tensor:
    """The Kullback-Leibler divergence between logits."""
    return _entropy(predicted, expected.sigmoid()) - _entropy(expected, expected.sigmoid())


def _entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
