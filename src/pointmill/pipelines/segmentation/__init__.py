"""Segmentation, as the pipelines see it."""
