"""Tensors that an int8 layer has rounded. They remember their levels, and so can stay bytes."""

from torch import Tensor, nn


def is_rounded(x: Tensor) -> bool:
    return hasattr(x, "levels")


def moved(result: Tensor, source: Tensor) -> Tensor:
    """`result` has only values of `source`, so if that was rounded, it still is."""
    return source.levels.round(result) if hasattr(source, "levels") else result


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return moved(x.index_select(0, rows.long()), x)


def as_picture(x: Tensor) -> Tensor:
    """From channels last to 1 x C x H x W, which onnxruntime's fastest integer kernels take.

    They work with channels last themselves, so no data moves.
    """
    return x[(None,) * (4 - x.ndim)].permute(0, 3, 1, 2)


def from_picture(picture: Tensor, axes: int) -> Tensor:
    return picture.permute(0, 2, 3, 1).squeeze(tuple(range(4 - axes)))


class Sum(nn.Module):
    """A module, so that an int8 network can round it."""

    def __init__(self, relu: bool = False) -> None:
        super().__init__()
        self.relu = relu

    def forward(self, *terms: Tensor) -> Tensor:
        total = sum(terms[1:], terms[0])
        return total.relu() if self.relu else total
