"""Running jobs: job directories and attempts, and Dask workers on this machine or a cluster."""
