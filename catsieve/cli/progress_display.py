"""A running campaign's progress on stderr: log lines and, in a terminal, a live summary below them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from catsieve.campaigns.logs import attach_log_handler
from catsieve.cli.printing import escape_control_characters

if TYPE_CHECKING:
    from catsieve.loop.config import BudgetConfig


@contextmanager
def display_progress(budget: BudgetConfig) -> Iterator[Callable[[dict[str, Any]], None] | None]:
    """Print log records, and yield the `watch` callback for `Campaign.start`, or None without a terminal."""
    console = Console(stderr=True)
    with attach_log_handler(_ConsoleLogHandler(console)):
        if not console.is_terminal:
            yield None
            return
        columns = (
            SpinnerColumn(),
            TimeElapsedColumn(),
            BarColumn(12),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress_bar:
            task_id = progress_bar.add_task("preparing", total=budget.calculations)

            def update_progress_bar(progress: dict[str, Any]) -> None:
                description = format_progress_summary(progress, budget)
                progress_bar.update(task_id, completed=progress["calculations"], description=description)

            yield update_progress_bar


def format_progress_summary(progress: dict[str, Any], budget: BudgetConfig) -> str:
    """Return one line that summarizes `progress`, the argument of a `watch` callback, against `budget`."""
    limit = f"/{budget.calculations}" if budget.calculations else ""
    parts = [f"{progress['calculations']}{limit} calculations"]
    if progress["searches"]:
        parts.append(f"{progress['searches']} searches")
    potential = progress["potential"]
    if potential and potential["prerelaxed"] < progress["candidates"]:
        parts.append(f"{potential['prerelaxed']}/{progress['candidates']} pre-relaxed")
    parts.append(f"{progress['running']} running")
    state_counts = progress["states"]
    parts += [
        f"{state_counts[state]} {state}"
        for state in ("waiting", "estimated", "anomalous", "failed")
        if state_counts[state]
    ]
    if budget.force_calls:
        parts.append(f"{progress['force_calls']}/{budget.force_calls} force calls")
    elif progress["force_calls"]:
        parts.append(f"{progress['force_calls']} force calls")
    if budget.core_hours:
        parts.append(f"{progress['core_hours']:.2f}/{budget.core_hours:g} core-hours")
    if potential and potential["weight"] is not None:
        parts.append(f"potential's weight {potential['weight']:.2f}")
    if progress["best"]:
        name, energy = progress["best"]
        parts.append(f"best so far {energy:.3f} eV: {escape_control_characters(name)}")
    return ", ".join(parts)


class _ConsoleLogHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console = console
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        self._console.out(escape_control_characters(self.format(record), allowed="\n"), highlight=False)
