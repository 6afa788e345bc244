"""Datasets of scans with boxes."""
