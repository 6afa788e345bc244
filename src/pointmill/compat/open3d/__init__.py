"""Open3D-ML's configs and pipelines."""
