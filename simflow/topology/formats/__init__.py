"""The files that describe a fabric and its hosts."""
