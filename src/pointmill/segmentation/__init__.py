"""Semantic segmentation: a class for every point. Only `train` needs PyTorch."""
