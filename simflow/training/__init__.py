"""Training jobs: their models, layouts, schedules, kernels and memory."""
