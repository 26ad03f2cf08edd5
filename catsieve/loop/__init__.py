"""The driver, its scheduler and dispatcher, planning, and the executors that run jobs."""
