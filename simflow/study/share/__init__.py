"""Runs several jobs on one fabric."""
