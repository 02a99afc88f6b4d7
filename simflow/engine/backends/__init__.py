"""The ways to put a task graph's communications on the links."""
