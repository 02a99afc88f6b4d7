"""Searches the parallel layouts of a training job."""
