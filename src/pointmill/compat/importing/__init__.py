"""Detectors that other tools trained, as networks of ours."""
