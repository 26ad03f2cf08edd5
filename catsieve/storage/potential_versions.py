"""The rounds of fine-tuning of a campaign's potential.

Each round has a directory, `potentials/FINGERPRINT/round-N`, named after the configured potential. It holds
its training data until it ends, and then its outcome and any adopted weights.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from catsieve.core.files import write_atomically

if TYPE_CHECKING:  # `status` must not import ASE's calculators
    from catsieve.potentials.sources import PotentialSource

OUTCOME_FILE = "outcome.json"
RUNS_FILE = "runs.json"
MODEL_DIRECTORY = "model"


@dataclass(frozen=True)
class TuningOutcome:
    """The end of one round. The field names are the keys of its file.

    Attributes:
        step_count: The DFT steps that were stored at its start.
        is_adopted: Whether its weights replace the previous version's.
        previous_error: The previous version's force error on the held-out runs, in eV/Å.
        error: That of its own weights. Both are None if the training failed.
    """

    step_count: int
    is_adopted: bool = False
    previous_error: float | None = None
    error: float | None = None


def read_outcomes(campaign_directory: Path, fingerprint: str) -> list[TuningOutcome]:
    """Return the outcomes of the ended rounds on the potential with `fingerprint`, oldest first."""
    outcomes = []
    with suppress(FileNotFoundError, ValueError):  # the first round without a readable outcome runs again
        for index in count():
            path = _get_round_directory(campaign_directory, fingerprint, index) / OUTCOME_FILE
            outcomes.append(TuningOutcome(**json.loads(path.read_bytes())))
    return outcomes


class PotentialVersions:
    """The fine-tuned versions of the potential `base` in `campaign_directory`.

    Attributes:
        outcomes: Of the rounds that have ended, oldest first.
    """

    def __init__(self, campaign_directory: Path, base: PotentialSource) -> None:
        self.base = base
        self.outcomes = read_outcomes(campaign_directory, base.fingerprint)
        self._campaign_directory = campaign_directory.resolve()

    @property
    def next_directory(self) -> Path:
        """The directory of the round that has not ended yet."""
        return self._get_round_directory(len(self.outcomes))

    def find_latest(self) -> PotentialSource:
        """Return the latest adopted version whose weights exist, or else `base`."""
        for index, outcome in reversed(list(enumerate(self.outcomes))):
            directory = self._get_round_directory(index) / MODEL_DIRECTORY
            if outcome.is_adopted and directory.is_dir():
                source = self.base.from_directory(directory, self.base.device)
                return replace(source, label=f"{self.base.label}, fine-tuned in round {index + 1}")
        return self.base

    def end_round(self, outcome: TuningOutcome) -> None:
        """Record the `outcome` of the round in `next_directory`, and delete what it no longer needs."""
        directory = self.next_directory
        with write_atomically(directory / OUTCOME_FILE) as path:
            path.write_text(json.dumps(asdict(outcome)))
        self.outcomes.append(outcome)
        (directory / RUNS_FILE).unlink(missing_ok=True)
        if not outcome.is_adopted:
            shutil.rmtree(directory / MODEL_DIRECTORY, ignore_errors=True)

    def _get_round_directory(self, index: int) -> Path:
        return _get_round_directory(self._campaign_directory, self.base.fingerprint, index)


def _get_round_directory(campaign_directory: Path, fingerprint: str, index: int) -> Path:
    return campaign_directory / "potentials" / fingerprint / f"round-{index + 1}"
