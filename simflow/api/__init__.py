"""The public functions that simulate: each builds a task graph, runs it and analyses it."""
