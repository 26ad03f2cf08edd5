"""Attaching a handler to catsieve's logger for the duration of a command."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def attach_log_handler(handler: logging.Handler) -> Iterator[None]:
    """Send catsieve's log records to `handler`, and close it on exit. An unset log level becomes INFO."""
    logger = logging.getLogger("catsieve")
    previous_level = logger.level
    logger.setLevel(previous_level or logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        handler.close()
