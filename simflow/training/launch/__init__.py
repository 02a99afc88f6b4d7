"""Readers of launch scripts, arguments and configuration files. They parse and never run."""
