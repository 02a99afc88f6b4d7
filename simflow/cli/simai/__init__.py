"""`simflow simai`: one module for each of SimAI's programs."""
