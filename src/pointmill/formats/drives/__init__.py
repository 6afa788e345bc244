"""Drives: scans in order of time, from a bag, a folder or a dataset."""
