"""Minima hopping: finds the low-energy geometries of flexible adsorbates with a cheap calculator.

`source` makes one search job for each species on each surface, and turns the minima into candidates. `search`
runs one such job.
"""
