"""Reads a simulation's timeline: bottlenecks, breakdowns, bounds and confidence."""
