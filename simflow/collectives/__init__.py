"""What the library does with a collective: its connections, chunks and steps."""
