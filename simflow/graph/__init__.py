"""The task graph, which every front end builds and the engine runs."""
