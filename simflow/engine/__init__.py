"""Runs workloads, benchmarks and bare flows on a fabric."""
