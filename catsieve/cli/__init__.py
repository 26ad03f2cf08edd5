"""The `campaign` command: parse, call the Python API, print."""
