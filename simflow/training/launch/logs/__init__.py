"""The job and the measured step in the log of a training run."""
