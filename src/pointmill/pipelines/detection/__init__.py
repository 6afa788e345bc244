"""Detection, as the pipelines see it."""
