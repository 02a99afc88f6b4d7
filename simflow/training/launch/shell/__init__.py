"""Enough of Bash to find the commands that a script would start, without running any."""
