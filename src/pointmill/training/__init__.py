"""The one training loop, its schedule and its checkpoints. Nothing here knows a task."""
