"""SimAI's workloads: their rows, their file and their task graph."""
