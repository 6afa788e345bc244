"""Clouds, boxes and time series read the same cells as the same numbers."""

import pytest

import pointmill
from pointmill import PointmillError
from pointmill.compat.paddlex.series.history import read_history
from pointmill.compat.paddlex.series.spec import SeriesSpec
from pointmill.formats.boxes.plain import read_boxes

SPEC = SeriesSpec(size={"in_chunk_len": 2}, info_params={"target_cols": "x,y"})
READERS = {
    "cloud": lambda path: pointmill.read(path).xyz[:, 0],
    "boxes": lambda path: read_boxes(path).values[:, 0],
    "series": lambda path: read_history(path, path.name, SPEC, None, None).past["x"],
}


@pytest.fixture(params=READERS)
def read_x(request, tmp_path):
    def read(separator, first, second, others, encoding="utf-8"):
        """The values of x in two rows, whose other numbers are all `others`."""
        header = ["x", "y", "z", "length", "width", "height", "yaw", "class_name"]
        rows = [header, *([x, *[others] * 6, "Car"] for x in (first, second))]
        lines = [separator.join(f'"{c}"' if separator in c else c for c in row) for row in rows]
        (path := tmp_path / "a.csv").write_text("\n".join(lines), encoding)
        return READERS[request.param](path).tolist()

    return read


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ((",", "1.250", "980", "2"), [1.25, 980]),
        (("\t", "1.250", "3.500", "2.000"), [1.25, 3.5]),
        ((";", "1,250", "3,500", "2,000"), [1.25, 3.5]),
        (("\t", "12,000", "980", "0,125"), [12, 980]),
        ((";", "1.250", "980", "2.5"), [1.25, 980]),
        ((",", "12,000", "1,204.5", "2"), [12000, 1204.5]),
        ((";", "12.000", "1.204.500", "2"), [12000, 1204500]),
        (("|", "1'204.5", "\N{MINUS SIGN}12\N{NO-BREAK SPACE}000", "2"), [1204.5, -12000]),
        ((";", "1,5e3", "+,5", "2"), [1500, 0.5]),
    ],
)
def test_the_cells_settle_the_marks(read_x, cells, values):
    assert read_x(*cells) == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("\t", "12,000", "13,500", "2"), "line 2.* '12,000' for x, whose comma may mark"),
        ((",", "980", "12,000", "2"), "line 3.* '12,000' for x.*write this value as 12,0000"),
        ((" ", "12,000", "13,500", "2,000"), "line 2.* '12,000' for x"),
        ((";", "980", "12,000", "2"), "line 3.* '12,000' for x"),
        ((";", "980", "1.250", "2"), "line 3.* '1.250' for x, whose point may mark"),
        (("\t", "980", "1.250", "2"), "line 3.* '1.250' for x"),
        ((";", "2,5", "2.125", "2,5"), "line 3.* '2.125' for x"),
        ((";", "2,5", "2.5", "2,5"), "line 3.* '2.5'.* not a number"),
        ((";", "2.5", "1,23,4", "2"), "line 3.* '1,23,4'.* not a number"),
        ((";", "2.5", "1_000", "2"), "line 3.* '1_000'.* not a number"),
    ],
)
def test_a_number_with_two_readings_or_none_is_refused(read_x, cells, message):
    with pytest.raises(PointmillError, match=message):
        read_x(*cells)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_every_kind_of_table_takes_the_same_encodings(read_x, encoding):
    assert read_x(";", "1,5", "2", "2", encoding) == [1.5, 2]
