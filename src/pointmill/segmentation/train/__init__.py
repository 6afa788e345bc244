"""The segmentation networks in PyTorch, and the crops that they are trained on."""
