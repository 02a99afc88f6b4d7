"""Accepting a cluster: the tests to run, and the parts that their results point to."""
