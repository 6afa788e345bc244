"""What a task does on either side of its network: points to inputs, outputs to results."""
