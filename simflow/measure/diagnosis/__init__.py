"""Says whether a measured run is slow, and why."""
