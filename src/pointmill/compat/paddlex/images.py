"""Image classification with a PaddleX model folder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps, UnidentifiedImageError
from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from pointmill.compat.paddlex.stacking import StackingPredictor
from pointmill.config.settings import Settings, validate
from pointmill.errors import ConfigError, InputError, ModelError
from pointmill.formats.spreadsheet import write_table
from pointmill.outputs import Output
from pointmill.predict.predictor import whole_number
from pointmill.predict.samples import Sample, SampleResult
from pointmill.visualization.colours import INK, PAPER

# Files and arrays as upright RGB images.

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")

_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM"]


def check_image(given: Any, name: str) -> None:
    """Refuse an input that is no usable image.

    Of a file, only the header is read.
    """
    if isinstance(given, Path):
        with _opened(given):
            return
    if isinstance(given, Image.Image):
        return
    if not isinstance(given, np.ndarray):
        raise InputError(
            f"{name} is of type {type(given).__name__}. Give an image's path or array."
        )
    shaped = given.ndim >= 2 and given.shape[2:] in [(), (1,), (3,), (4,)] and given.size
    if not shaped or given.dtype != np.uint8:
        raise InputError(
            f"{name} has shape {given.shape} and type {given.dtype}. "
            "Give height x width x 3 of uint8, in the order blue, green, red."
        )


def read_image(given: Path | np.ndarray | Image.Image) -> Image.Image:
    """Read an image from a file or an array.

    An array is taken as OpenCV gives it: blue, green, red.
    """
    if isinstance(given, Image.Image):
        return _upright_rgb(given)
    if isinstance(given, np.ndarray):
        pixels = np.atleast_3d(given)
        return Image.fromarray(pixels[..., [2, 1, 0] if pixels.shape[2] > 1 else [0, 0, 0]])
    with _opened(given) as stored:
        return _upright_rgb(stored)


def _upright_rgb(stored: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P":  # it warns if a palette with transparency goes straight to RGB
        image = image.convert("RGBA")
    return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{path}: not an image. Give one of {' '.join(SUFFIXES)}.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{path}: cannot be read ({cause}). Check the path and the file."
        ) from None


# The steps of `PreProcess.transform_ops`. Each takes and gives height x width x 3.

Step = Callable[[np.ndarray], np.ndarray]

_MOST_PIXELS = 10**8  # after resizing
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "linear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "cubic": Image.Resampling.BICUBIC,
}


def _fraction(value: Any) -> Any:
    """Parse a fraction such as `1./255.`, which PaddleX evaluates as Python."""
    if not isinstance(value, str) or "/" not in value:
        return value
    above, below = map(float, value.split("/"))
    return above / below if below else value


_square = BeforeValidator(lambda n: (n, n) if isinstance(n, int) else n)
_each_channel = BeforeValidator(lambda n: [n] * 3 if isinstance(n, int | float) else n)
_lower = BeforeValidator(lambda text: str(text).lower())

Size = Annotated[tuple[PositiveInt, PositiveInt], _square]  # width, height
Means = Annotated[tuple[float, float, float], _each_channel]
Deviations = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _each_channel]
Interpolation = Annotated[Literal["nearest", "bilinear", "linear", "bicubic", "cubic"], _lower]


class ResizeImage(Settings):
    resize_short: PositiveInt | None = None
    size: Size | None = None
    interpolation: Interpolation = "bilinear"
    backend: Annotated[Literal["cv2", "pil"], _lower] = "pil"

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.resize_short is None) == (self.size is None):
            raise ValueError("give either resize_short or size")
        return self

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        image, how = Image.fromarray(pixels), _FILTERS[self.interpolation]
        scale = (self.resize_short or 0) / min(image.size)
        width, height = self.size or (round(image.width * scale), round(image.height * scale))
        if width * height > _MOST_PIXELS:
            raise InputError(f"resized, it would have {width} x {height} pixels. Crop it first.")
        if self.backend == "pil":
            return np.asarray(image.resize((width, height), how))
        # OpenCV samples an image that it shrinks, where Pillow's `resize` averages.
        steps = image.width / width, 0, 0, 0, image.height / height, 0
        return np.asarray(image.transform((width, height), Image.Transform.AFFINE, steps, how))


class CropImage(Settings):
    size: Size = (224, 224)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        (rows, columns, _), (width, height) = pixels.shape, self.size
        if columns < width or rows < height:
            raise InputError(
                f"at {columns} x {rows} pixels it is smaller than the crop of {width} x {height}."
            )
        left, top = (columns - width) // 2, (rows - height) // 2
        return pixels[top : top + height, left : left + width]


class NormalizeImage(Settings):
    scale: Annotated[float, BeforeValidator(_fraction)] = 1 / 255
    mean: Means = (0.485, 0.456, 0.406)
    std: Deviations = (0.229, 0.224, 0.225)
    order: Literal["", "hwc"] | None = None
    channel_num: Literal[3] = 3

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        mean, std = np.array([self.mean, self.std], np.float32)
        return np.asarray((pixels * np.float32(self.scale) - mean) / std)


class ToCHWImage(Settings):
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return pixels.transpose(2, 0, 1)


_STEPS: dict[str, Any] = {
    kind.__name__: kind for kind in (ResizeImage, CropImage, NormalizeImage, ToCHWImage)
}


def read_steps(listed: Any, owner: str) -> list[Step]:
    owner = f"{owner}: PreProcess.transform_ops"
    if not (isinstance(listed, list) and all(map(_is_step, listed))):
        raise ConfigError(f"{owner} must be a list of steps, such as `- CropImage: {{size: 224}}`.")
    steps: list[Step] = []
    for entry in listed:
        [(name, settings)] = entry.items()
        if name not in _STEPS:
            raise ConfigError(f"{owner} has {name}, and pointmill has only {', '.join(_STEPS)}.")
        done = {type(step) for step in steps}
        if ToCHWImage in done or (name == "ResizeImage" and NormalizeImage in done):
            raise ConfigError(f"{owner} has {name} too late. The order is {', '.join(_STEPS)}.")
        steps.append(_step(name, settings or {}, owner))
    return steps


def _is_step(entry: Any) -> bool:
    if not isinstance(entry, Mapping) or len(entry) != 1:
        return False
    [settings] = entry.values()
    return not settings or isinstance(settings, Mapping)


def _step(name: str, settings: Mapping[str, Any], owner: str) -> Step:
    given = {key: value for key, value in settings.items() if value is not None}
    step: Step = validate(_STEPS[name], given, lambda _: f"{owner}, {name}: ")
    return step


# A photograph with its likeliest classes under it.

_WIDTH, _TALLEST, _LINE, _MOST_LINES = 640, 900, 26, 10


def captioned(image: Image.Image, classes: Sequence[tuple[str, float]]) -> Image.Image:
    scale = min(_WIDTH / image.width, _TALLEST / image.height)
    image = image.resize((round(image.width * scale) or 1, round(image.height * scale) or 1))
    shown = classes[:_MOST_LINES]
    page = Image.new("RGB", (_WIDTH, image.height + _LINE * len(shown) + 16), PAPER)
    page.paste(image, ((_WIDTH - image.width) // 2, 0))
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(18)
    for number, (name, score) in enumerate(shown):
        y = image.height + 8 + _LINE * (number + 0.5)
        draw.text((80, y), f"{score:.3f}", INK, font, anchor="rm")
        draw.text((96, y), " ".join(name.split()), INK, font, anchor="lm")
    return page


# The likeliest classes of images.

_DECIMALS = 5  # as in PaddleX


class ImageResult(SampleResult):
    """The likeliest classes of one image.

    The likeliest class comes first. `scores` are the network's outputs, as it gives them.
    """

    SUFFIX = ".json"

    def __init__(
        self, sample: Sample, ids: list[int], scores: list[float], names: list[str]
    ) -> None:
        super().__init__(sample.origin)
        self.class_ids, self.scores, self.label_names = ids, scores, names
        self._image = sample.content

    def __repr__(self) -> str:
        return f"ImageResult({self._origin}, {self.label_names[0]!r}, {self.scores[0]})"

    def to_dict(self) -> dict[str, Any]:
        return {key: self[key] for key in ("input_path", "class_ids", "scores", "label_names")}

    def _picture(self) -> Image.Image:
        return captioned(
            read_image(self._image), [*zip(self.label_names, self.scores, strict=True)]
        )

    def _write_csv(self, output: Output) -> None:
        rows = zip(self.class_ids, self.label_names, self.scores, strict=True)
        write_table(output, [("class_id", "label_name", "score"), *rows])


class ImagePredictor(StackingPredictor):
    """Classifies images with a PaddleX model."""

    NOUN, SUFFIXES, RESULT = "images", SUFFIXES, ImageResult

    def load(self, topk: int | None = None) -> None:
        owner, config = self._backend.source, self.config
        self._steps = read_steps(config.at("PreProcess.transform_ops"), owner)
        self._topk = whole_number(
            config.at("PostProcess.Topk.topk", 1) if topk is None else topk, "topk"
        )
        if not isinstance(labels := config.at("PostProcess.Topk.label_list", []), list):
            raise ConfigError(f"{owner}: PostProcess.Topk.label_list must be a list of names.")
        self._labels = list(map(str, labels))
        super().load()
        self._require_inputs(1)

    def results(self, inputs: Any, batch_size: int, topk: int | None = None) -> Iterator[Any]:
        topk = None if topk is None else whole_number(topk, "topk")
        return self._results_of(inputs, self._accept, batch_size, topk=topk)

    def _accept(self, given: Any, name: str) -> Any:
        check_image(given, name)
        return given

    def _arrays(self, sample: Sample) -> list[np.ndarray]:
        pixels = np.asarray(read_image(sample.content))
        try:
            for step in self._steps:
                pixels = step(pixels)
        except InputError as error:
            raise InputError(f"{sample.origin}: {error}") from None
        return [pixels]

    def _finish(self, sample: Sample, output: np.ndarray, topk: int | None = None) -> ImageResult:
        scores, labels = output.ravel(), self._labels
        if labels and len(labels) != len(scores):
            raise ModelError(
                f"{self._backend.source}: label_list has {len(labels)} names, and the network "
                f"scores {len(scores)} classes. Give a name for each."
            )
        if not np.isfinite(scores).all():
            raise ModelError(f"{sample.origin}: the network's scores are not numbers.")
        ids = np.argsort(-scores.astype(float), kind="stable")[: topk or self._topk].tolist()
        names = [labels[number] if labels else str(number) for number in ids]
        return ImageResult(sample, ids, [round(float(scores[n]), _DECIMALS) for n in ids], names)
