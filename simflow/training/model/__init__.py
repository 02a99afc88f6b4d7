"""What the layers of a model compute, send and store."""
