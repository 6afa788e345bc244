"""Delimited text: CSV, XYZ, TXT and PTS."""
