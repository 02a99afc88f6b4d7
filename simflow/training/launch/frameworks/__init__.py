"""Configuration files of training frameworks, each read through its table in `data/`."""
