"""The Point Cloud Library's PCD, as `ascii`, `binary` and `binary_compressed`."""
