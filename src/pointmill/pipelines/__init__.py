"""Whole jobs that need PyTorch. The entry modules import it only once they know it is there."""
