"""Atomic structures: the candidate pool, surfaces, symmetry, neighbors, molecules and structure files."""
