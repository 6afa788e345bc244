"""The detectors in PyTorch, and the data that they are trained on."""
