"""The fabric as arrays: generators, SimAI files, summaries and networkx export."""
