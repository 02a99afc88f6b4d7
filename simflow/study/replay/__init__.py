"""What a replayed trace shows: late ranks, transfers, the critical path and what-ifs."""
