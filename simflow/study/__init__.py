"""Many simulations at once: sweeps, and the search for a layout."""
