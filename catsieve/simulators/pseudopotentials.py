"""Pseudopotential directories: finding each element's file, fingerprinting it, and choosing cutoffs."""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from catsieve.core.errors import InputError
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft_codes import get_code_spec
from catsieve.simulators.elements import check_hubbard_shell

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pseudopotential:
    """One element's pseudopotential file."""

    path: Path
    text: str
    cutoffs: Mapping[str, float]  # the recommended minimum of each cutoff keyword, in the code's unit
    has_frozen_f: bool = False  # True for a lanthanide with its 4f electrons in the core
    shells: frozenset[str] | None = None  # that U can act on, such as "3d"; None if the file omits them

    @property
    def fingerprint(self) -> str:
        """A digest of the file's text."""
        return hashlib.sha256(self.text.encode()).hexdigest()[:12]


class PseudopotentialLibrary:
    """The pseudopotentials of a campaign, by element symbol.

    Args:
        config: The [simulator] section.
        find_file: Returns a pseudopotential, given the directory, the element symbol, and the name that the
            user chose for it or None.

    Attributes:
        fingerprints: The fingerprint of each element that `check` has validated.
    """

    def __init__(
        self, config: SimulatorConfig, find_file: Callable[[Path, str, str | None], Pseudopotential]
    ) -> None:
        self._config = config
        self._spec = get_code_spec(config.code)
        self._find_file = find_file
        self.fingerprints: dict[str, str] = {}

    @property
    def directory(self) -> Path:
        """The pseudopotential directory. Raises InputError if it is not set or does not exist."""
        directory = get_pseudopotential_directory(self._config)
        if directory is None:
            raise InputError(
                "simulator.pseudopotentials is missing: name their directory, "
                f"or set {self._spec.pseudopotential_variable}"
            )
        if not directory.is_dir():
            raise InputError(
                f"simulator.pseudopotentials: {directory} is not a directory: name the one that has them"
            )
        return directory

    def __getitem__(self, symbol: str) -> Pseudopotential:
        """Read the file of the element `symbol`. It is not cached, as it may change during a campaign.

        Raises:
            InputError: The file is missing, or differs from its fingerprint in the config.
        """
        element = self._config.elements.get(symbol)
        pseudopotential = self._find_file(
            self.directory, symbol, element.pseudopotential if element else None
        )
        actual = pseudopotential.fingerprint
        expected = self._config.fingerprints.get(symbol, actual)
        if actual != expected:
            raise InputError(describe_fingerprint_mismatch(symbol, actual, expected))
        return pseudopotential

    def get_recommended_cutoff(self, keyword: str, symbols: Iterable[str]) -> tuple[float, str]:
        """Return the highest value of `keyword` that is recommended for `symbols` (or 0), and its element."""
        recommendations = ((self[symbol].cutoffs.get(keyword, 0.0), symbol) for symbol in symbols)
        return max(recommendations, default=(0.0, ""))

    def choose_cutoff(self, keyword: str, symbols: Sequence[str], minimum: float) -> float:
        """Return the default of `keyword`: a stored campaign's value, or else one that suits all `symbols`.

        `minimum` is its lower bound, in the keyword's unit.
        """
        recommended, _ = self.get_recommended_cutoff(keyword, symbols)
        cutoff = self._config.default_cutoffs.get(keyword) or max(minimum, math.ceil(recommended))
        return int(cutoff) if cutoff == int(cutoff) else cutoff

    def check(self, symbols: Sequence[str], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Fingerprint the files of `symbols`, and return facts about them and the cutoffs in `keywords`.

        Logs a warning for a cutoff below the recommended one.

        Raises:
            InputError: An element that is new to the campaign has no valence shell for its U, or needs more
                than the campaign's default cutoff.
        """
        files = {symbol: self[symbol] for symbol in symbols}
        new_symbols = [symbol for symbol in symbols if symbol not in self._config.fingerprints]
        for symbol in new_symbols:
            check_hubbard_shell(self._config, symbol, files[symbol].has_frozen_f, files[symbol].shells)
        cutoffs = {
            keyword: self._check_cutoff(keyword, keywords[keyword], symbols, new_symbols)
            for keyword in self._spec.cutoff_keywords
        }
        self.fingerprints |= {symbol: file.fingerprint for symbol, file in files.items()}
        descriptions = {
            symbol: f"{file.path.relative_to(self.directory)} {file.fingerprint}"
            for symbol, file in files.items()
        }
        return {"pseudopotentials": descriptions, "cutoffs": cutoffs}

    def _check_cutoff(
        self, keyword: str, cutoff: float, symbols: Sequence[str], new_symbols: Sequence[str]
    ) -> str:
        """Return the description of `cutoff` that `campaign check` prints."""
        key = f"simulator.parameters.{keyword}"
        unit = self._spec.cutoff_unit
        recommended, symbol = self.get_recommended_cutoff(keyword, new_symbols)
        if round(recommended) > cutoff and keyword not in self._config.parameters:
            raise InputError(
                f"{key} is {cutoff:g} {unit} for this campaign's calculations, but {recommended:.0f} {unit} "
                f"is recommended for the new element {symbol}: start a new campaign in another directory, "
                f"or set {keyword} = {cutoff:g} to accept less converged energies for {symbol}"
            )
        recommended, symbol = self.get_recommended_cutoff(keyword, symbols)
        if round(recommended) <= cutoff:
            return f"{cutoff:g} {unit}"
        summary = f"{cutoff:g} {unit}, below the {recommended:.0f} {unit} recommended for {symbol}"
        log.warning(
            "%s is %s, so energies may not be converged. "
            "A new campaign without that key uses a sufficient cutoff",
            key,
            summary,
        )
        return summary


def get_pseudopotential_directory(config: SimulatorConfig) -> Path | None:
    """Return the directory that `config` names, or else the one in the code's environment variable."""
    variable = get_code_spec(config.code).pseudopotential_variable
    if config.pseudopotentials or variable is None:
        return config.pseudopotentials
    path = (os.environ | config.environment).get(variable)
    return Path(path).expanduser().resolve() if path else None


def get_cutoffs(settings: Mapping[str, Any]) -> dict[str, float]:
    """Return the cutoffs in a campaign's `settings`, by the code's keyword and in its unit."""
    keywords = get_code_spec(settings.get("simulator.code", "")).cutoff_keywords
    return {keyword: settings[f"simulator.parameters.{keyword}"] for keyword in keywords}


def describe_fingerprint_mismatch(symbol: str, actual: str, expected: str) -> str:
    """Return the error message for the element `symbol`, whose fingerprint is `actual` and not `expected`."""
    return (
        f"simulator.pseudopotentials: the file for {symbol} has the fingerprint {actual}, and not {expected} "
        "as when the campaign was checked: restore the original file"
    )
