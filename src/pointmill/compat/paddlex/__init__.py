"""PaddleX's model folders, for images and time series."""
