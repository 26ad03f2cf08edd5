"""Surrogate models, which predict adsorption energies with uncertainties."""
