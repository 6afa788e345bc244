import pointmill
from tests.clouds import labels, miou, with_fields


def test_the_built_in_model_finds_the_classes_of_a_real_village(aerial, shared):
    """A guard against broken weights or preprocessing, a little under the published score."""
    village = pointmill.read(shared / "data/aerial/test/0563_6449_village.laz")
    truth = village.fields["classification"]
    assert miou(labels(aerial, with_fields(village, classification=0 * truth)), truth) > 85
