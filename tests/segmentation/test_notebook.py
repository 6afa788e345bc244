import pointmill
from pointmill.visualization.colours import class_for_each, distinct_colour, palette
from tests.browser import pixels_of, share_of


def test_results_show_as_pictures(predictor, town, detector, drives):
    pixels = pixels_of(next(predictor(town))._repr_png_())
    assert all(share_of(pixels, ink) > 0.01 for ink in palette(class_for_each([2, 5, 6], {})))
    finder = pointmill.Predictor(detector.model_dir, score_threshold=0.1)
    found = next(finder(drives / "val/16.pcd"))
    assert share_of(pixels_of(found._repr_png_()), distinct_colour(0)) > 0


def test_an_empty_result_shows_as_text(predictor, town):
    assert next(predictor(town[:0]))._repr_png_() is None
