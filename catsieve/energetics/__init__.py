"""Reference energies, their plausibility, and surface stability."""
