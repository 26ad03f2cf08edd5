"""Job kinds and records, errors, the config base, plug-in loading, atomic writes and liveness checks."""
