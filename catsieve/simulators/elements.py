"""The elements of a campaign, and the settings in [simulator.elements]."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ase.data import atomic_numbers, chemical_symbols

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.simulators.config import ElementConfig, SimulatorConfig

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

# The open shell of each range of the periodic table, by the range's last atomic number.
OPEN_SHELLS = {2: "1s", 10: "2p", 18: "3p", 30: "3d", 36: "4p", 48: "4d", 54: "5p", 56: "5d", 71: "4f"}
OPEN_SHELLS |= {80: "5d", 86: "6p", 118: "5f"}
PERIOD_LAST_NUMBERS = (2, 10, 18, 36, 54, 86, 118)
LANTHANIDES = frozenset(chemical_symbols[58:72])  # those with 4f electrons


class HubbardCorrection(NamedTuple):
    """An effective Hubbard U, and the shell that it acts on."""

    u: float  # eV
    shell: str  # such as "3d"


def collect_element_symbols(pool: Pool, references: Sequence[Job]) -> list[str]:
    """Return the symbols of the elements in `pool` and `references`, sorted by atomic number.

    H is always included, because most reference molecules contain it.
    """
    numbers = {1, *pool.get_elements()}.union(*(job.atoms.numbers for job in references))
    return [chemical_symbols[number] for number in sorted(numbers)]


def get_hubbard_correction(config: SimulatorConfig, symbol: str) -> HubbardCorrection | None:
    """Return the correction that `config` sets for the element `symbol`, or None if it has no U."""
    element = config.elements.get(symbol, ElementConfig())
    if not element.u:
        return None
    atomic_number = atomic_numbers[symbol]
    if element.orbital is None:
        range_end = min(last for last in OPEN_SHELLS if last >= atomic_number)
        return HubbardCorrection(element.u, OPEN_SHELLS[range_end])
    period = 1 + sum(last < atomic_number for last in PERIOD_LAST_NUMBERS)
    principal_number = period - "pdf".index(element.orbital)
    return HubbardCorrection(element.u, f"{principal_number}{element.orbital}")


def check_hubbard_shell(
    config: SimulatorConfig, symbol: str, has_frozen_f: bool, shells: Collection[str] | None
) -> None:
    """Raise InputError if an element's U acts on a shell that its pseudopotential lacks.

    Args:
        config: The [simulator] section.
        symbol: The element.
        has_frozen_f: Whether the pseudopotential has the 4f electrons in its core.
        shells: Its valence shells, such as "3d"; None if they are unknown.
    """
    correction = get_hubbard_correction(config, symbol)
    if correction is None:
        return
    key = f"simulator.elements.{symbol}"
    if has_frozen_f and correction.shell == "4f":
        example = f' (pseudopotential = "{symbol}")' if config.code == "vasp" else ""
        raise InputError(
            f"{key}.u acts on 4f, but the pseudopotential has the 4f electrons in its core: "
            f"remove u, or set {key}.pseudopotential to one with 4f in the valence{example}"
        )
    if shells is not None and correction.shell not in shells:
        shell_list = ", ".join(sorted(shells)) or "none"
        raise InputError(
            f"{key}.u acts on {correction.shell}, but the pseudopotential's labeled valence orbitals are "
            f"{shell_list}: remove u, or change {key}.orbital or {key}.pseudopotential"
        )


def check_element_symbols(config: SimulatorConfig) -> None:
    """Raise InputError if a key of `config.elements` is not an element symbol."""
    for symbol in config.elements:
        if symbol not in chemical_symbols[1:]:
            raise InputError(
                f"simulator.elements.{symbol}: use an element's symbol as the key, as Fe = {{ u = 4.0 }}"
            )
