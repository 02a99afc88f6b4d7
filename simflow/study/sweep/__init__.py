"""Runs a matrix of cases, here or on Dask, and stores the results."""
