"""Simulate GPU-cluster collectives on a flow engine."""

__version__ = "0.1.0"
