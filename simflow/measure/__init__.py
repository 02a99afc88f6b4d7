"""Reads measurements and compares them with simulation."""
