"""Runs a task graph on a cluster."""
