"""The config, the `Campaign` class, examples and queries."""
