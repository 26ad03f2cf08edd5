"""Objectives, posterior samples, batch selection, the energy window, the stop rule and rankings."""
