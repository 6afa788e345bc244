"""Object detection: boxes around the objects in a scan. Only `train` needs PyTorch."""
