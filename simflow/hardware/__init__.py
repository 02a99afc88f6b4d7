"""The GPU catalogue, and the profiles that turn wire speeds into library behaviour."""
