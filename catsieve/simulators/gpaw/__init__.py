"""The GPAW backend."""
