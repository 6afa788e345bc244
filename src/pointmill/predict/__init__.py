"""Running a bundle on clouds: one cloud, a batch of files, a cluster. No PyTorch."""
