import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _share_out_the_training():
    """These tests train their own models."""


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
