"""Bundles and the engines that run them. Nothing here knows about point clouds."""
