"""Tensors that an int8 layer has rounded. They remember their levels, and so can stay bytes."""

from torch import Tensor, nn


def is_rounded(x: Tensor) -> bool:
    return hasattr(x, "levels")


def moved(result: Tensor, source: Tensor) -> Tensor:
    """Mark `result`, which has only values of `source`, as rounded if `source` was."""
    return source.levels.round(result) if hasattr(source, "levels") else result


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return moved(x.index_select(0, rows.long()), x)


def to_nchw(x: Tensor) -> Tensor:
    """Reshape channels-last values to 1 x C x H x W, for onnxruntime's fastest integer kernels.

    Those work with channels last themselves, so no data moves.
    """
    return x[(None,) * (4 - x.ndim)].permute(0, 3, 1, 2)


def from_nchw(nchw: Tensor, axes: int) -> Tensor:
    """The inverse of `to_nchw`, to a tensor with this many axes."""
    return nchw.permute(0, 2, 3, 1).squeeze(tuple(range(4 - axes)))


class Sum(nn.Module):
    """Addition as a module, so that an int8 network can round it."""

    def __init__(self, relu: bool = False) -> None:
        super().__init__()
        self.relu = relu

    def forward(self, *terms: Tensor) -> Tensor:
        total = sum(terms[1:], terms[0])
        return total.relu() if self.relu else total
