"""The passes of a training step, and their order on each stage."""
