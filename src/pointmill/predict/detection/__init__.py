"""Boxes around the objects in scans."""
