"""The exception that distinguishes invalid input from other failures."""

import math


class InputError(ValueError):
    """Input that the user must change. The message names the key or file, and the fix."""


def format_estimate(count: float) -> str:
    """Format `count` to two significant digits, for a message that says it exceeds a limit.

    The value is rounded up, so that it never prints as equal to the limit.
    """
    step = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return f"{math.ceil(count / step) * step:,}"
