"""Thread-level parallelism with one torch thread for each task.

The surrogates' tensors are too small to gain from torch's intra-op parallelism.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import torch


def set_thread_count(thread_count: int) -> None:
    """Set torch's intra-op thread count for the calling thread."""
    # A thread's first torch call adopts the count that any thread set last, even if it follows
    # set_num_threads. So trigger that initialization first.
    torch.get_num_threads()
    torch.set_num_threads(thread_count)


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], cancel_event: Event
) -> list[Output]:
    """Apply `function` to `items` concurrently, and return the results in order.

    `cancel_event` is set on any exception, KeyboardInterrupt included, so that running tasks can return.
    """
    thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(thread_count, initializer=set_thread_count, initargs=(1,)) as executor:
        try:
            return list(executor.map(function, items))
        except BaseException:
            cancel_event.set()
            raise
        finally:
            torch.set_num_threads(thread_count)


def make_slices(row_count: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of `chunk_size` rows that cover `row_count` rows."""
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]


def map_chunks[Output](function: Callable[[slice], Output], row_count: int, chunk_size: int) -> list[Output]:
    """Apply `function` to each slice of `make_slices(row_count, chunk_size)`, concurrently.

    Small chunks keep temporaries in the CPU cache. The execution order is arbitrary, so `function` must
    not draw random numbers.
    """
    chunks = make_slices(row_count, chunk_size)
    if len(chunks) == 1:
        return [function(chunks[0])]
    return map_in_threads(function, chunks, Event())
