"""Classifying many files, on threads, worker processes or a Dask cluster."""
