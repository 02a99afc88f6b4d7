"""The stand-in for SimAI's programs: their settings and their result files."""
