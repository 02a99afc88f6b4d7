"""What the GPUs do: op graphs, rank groups, SimAI files and micro-benchmarks."""
