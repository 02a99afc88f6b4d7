"""Searches fabrics for a workload."""
