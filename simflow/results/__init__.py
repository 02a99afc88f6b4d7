"""Result types. Their field names are the JSON keys."""
