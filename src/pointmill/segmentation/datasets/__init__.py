"""Datasets of labelled clouds."""
