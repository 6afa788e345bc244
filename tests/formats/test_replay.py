import numpy as np
import pytest

import pointmill
from pointmill import PointmillError
from pointmill.formats import open_cloud
from pointmill.formats.rows import Dialect


def column(source, name):
    return np.concatenate([chunk.fields[name] for chunk in source.chunks([name], 1)]).tolist()


def test_a_text_file_is_parsed_once_for_a_prediction(predictor, town, tmp_path, monkeypatch):
    np.savetxt(path := tmp_path / "a.xyz", town.xyz[:5000], "%.2f")
    parse, rows = Dialect.parse, []
    monkeypatch.setattr(
        Dialect,
        "parse",
        lambda self, block, *rest: rows.extend(block.rows) or parse(self, block, *rest),
    )
    next(predictor(path)).save(tmp_path / "out.xyz")
    assert 5000 <= len(rows) < 10_000
    np.testing.assert_allclose(pointmill.read(tmp_path / "out.xyz").xyz, town.xyz[:5000], atol=0.01)


def test_a_fault_in_a_column_counts_only_if_it_is_asked_for(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "x,y,z,red,intensity\n" + "1,2,3,4,5\n" * 3000 + "1,2,3,4,hi"
    )
    source = open_cloud(path)
    assert column(source, "red") == column(source, "red") == [4] * 3001
    with pytest.raises(PointmillError, match="line 3002 has 'hi' for intensity"):
        column(source, "intensity")
