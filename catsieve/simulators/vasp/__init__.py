"""The VASP backend."""
