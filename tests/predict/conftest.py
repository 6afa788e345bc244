import laspy
import pytest


@pytest.fixture(scope="session")
def mosaic(town_file):
    """Writes copies of the test tile side by side, and returns the path."""

    def write(path, copies):
        las = laspy.read(town_file)
        las.change_scaling([0.001] * 3)
        x, y = las.X.copy(), las.Y.copy()
        path.parent.mkdir(parents=True, exist_ok=True)
        with laspy.open(path, "w", header=las.header) as writer:
            for copy in range(copies):
                las.X, las.Y = x + copy % 8 * 110_000, y + copy // 8 * 110_000
                writer.write_points(las.points)
        return path

    return write
