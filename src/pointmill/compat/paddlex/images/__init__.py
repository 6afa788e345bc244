"""Image classification from a PaddleX folder."""
