"""Clouds as images, with NumPy and Pillow alone."""
