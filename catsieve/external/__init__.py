"""Runs that were calculated outside the driver: matching them to a campaign's jobs, and job directories."""
