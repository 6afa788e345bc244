"""Bounding box files, and the folder layouts of detection datasets."""
