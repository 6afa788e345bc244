"""From scans with boxes to the batches of a detector."""
