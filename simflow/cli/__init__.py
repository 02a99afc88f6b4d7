"""One module a command: parse options, call the API, print."""
