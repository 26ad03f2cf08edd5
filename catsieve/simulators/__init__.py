"""Simulators, which relax a job's structure, and the checks on their results."""
