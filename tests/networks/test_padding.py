import torch

from pointmill.networks.padding import padded
from pointmill.runtime.bundle import BUILT_IN
from pointmill.segmentation.train.task import _simulated_inputs
from pointmill.training.weights import load_network


def test_few_lengths_remain_and_none_grows_by_over_a_quarter():
    lengths = {n: len(padded({"x": torch.arange(n)})["x"]) for n in range(0, 4096, 3)}
    assert all(n <= length <= 1.25 * n for n, length in lengths.items())
    assert len({length for n, length in lengths.items() if n > 1024}) == 8


def test_the_logits_of_the_real_points_stay():
    network = load_network(BUILT_IN / "aerial")
    inputs = {k: torch.from_numpy(v) for k, v in _simulated_inputs(network.spec, 1000).items()}
    with torch.no_grad():
        plain, longer = network(inputs), network(padded(inputs))
    assert len(longer) > len(plain)
    torch.testing.assert_close(longer[: len(plain)], plain, atol=1e-3, rtol=0)
