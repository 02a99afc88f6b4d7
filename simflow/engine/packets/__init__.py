"""Sets up the packet engine for a graph, runs it, and reads what happened."""
