"""The protocol that the driver uses to get candidates from a source."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from catsieve.core.jobs import Job, Result
from catsieve.structures.pool import Pool


@runtime_checkable
class Source(Protocol):
    """A source of candidates, which can depend on jobs such as a bulk relaxation or a search.

    `results` maps the name of each of the source's finished jobs, including failed ones, to its result.
    """

    def jobs(self, results: Mapping[str, Result]) -> list[Job]:
        """Return all prerequisite jobs that are known given `results`, finished or not. Often empty."""

    def candidates(self, results: Mapping[str, Result]) -> Pool:
        """Return all candidates that are available given `results`. The pool can be empty."""

    def preview(self) -> Pool:
        """Return the candidates as they are before any calculation, for input validation and counts."""

    def describe(self) -> dict[str, Any]:
        """Return JSON-serializable, source-specific fields for `campaign check`. Often empty."""
