"""Labelled data: where it is, what it holds, and a simulator that makes more."""
