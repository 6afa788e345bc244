"""Simulated streets: what stands in them, and how a lidar and cameras see it."""
