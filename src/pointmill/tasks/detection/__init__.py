"""From a scan to the inputs of a pillar detector, and from its outputs to boxes."""
