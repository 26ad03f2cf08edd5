"""Polling, for tests of other processes."""

import time


def wait_until(condition, timeout=120, interval=0.05):
    """Call `condition` every `interval` seconds and return its first true value, or fail after `timeout`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(interval)
    return value
