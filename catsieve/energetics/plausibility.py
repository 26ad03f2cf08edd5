"""Detection of adsorption energies that no real surface could give. All energies are in eV.

The limits are several times any genuine deviation, so that an unexpectedly strong site is kept. They depend
on the set of energies and not on their order, so a reader derives the same states as the driver.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from statistics import median_high, median_low

from catsieve.energetics.references import DEFAULT_REFERENCE_GASES, Reaction

MAX_DEVIATION_EV = 10.0  # the most that one adsorbate's binding, or a reconstruction, can contribute
EV_PER_HEAVY_ATOM = 3.0  # formation from, or binding relative to, the default reference gases
BINDING_EV_PER_HYDROGEN = 1.0
FORMATION_EV_PER_HYDROGEN = 0.5
SHIFT_EV_PER_CUSTOM_GAS = 7.0  # of the reference, by one non-standard molecule: at most that of a free atom
MAX_UNCONFIRMED_EV = 25.0  # for an adsorbate's only energy, if the campaign did not calculate its reference
# As references, these keep an energy within the range of the default gases.
STANDARD_GASES = {*DEFAULT_REFERENCE_GASES.values(), "O2", "O=O", "F2", "FF", "Cl2", "ClCl"}

type Energies = Mapping[int, float]  # by pool row


def get_median(energies: Collection[float]) -> float:
    """Return the median of `energies`; of two middle values, the one nearer to zero."""
    return min(median_low(energies), median_high(energies), key=lambda energy: (abs(energy), energy))


def find_implausible_energies(
    energies: Mapping[str, Energies],
    reactions: Mapping[str, Reaction],
    get_surface: Callable[[int], str | None],
    get_atomic_numbers: Callable[[int], Sequence[int]],
) -> dict[int, str]:
    """Return the reason for each implausible adsorption energy, by pool row.

    Args:
        energies: The adsorption energies of each adsorbate.
        reactions: Each adsorbate's reference. A replay has none.
        get_surface: Gives a row's clean slab, or None in a replay.
        get_atomic_numbers: Gives a row's adsorbate atoms. Only called if an energy is suspect.
    """
    reasons: dict[int, str] = {}
    for adsorbate, by_row in energies.items():
        if not by_row:
            continue
        lowest = min(by_row.values())
        highest = max(by_row.values())
        if max(-lowest, highest, highest - lowest) <= MAX_DEVIATION_EV:
            continue
        numbers = get_atomic_numbers(next(iter(by_row)))
        reaction = reactions.get(adsorbate)
        if reaction and reaction.gases and not reaction.constant:
            reasons.update(_find_out_of_range(by_row, *_get_physical_range(numbers, reaction)))
        elif len(by_row) == 1 and abs(lowest) > MAX_UNCONFIRMED_EV:
            other_medians = [
                get_median(other.values()) for name, other in energies.items() if other and name != adsorbate
            ]
            reasons.update(_find_unconfirmed(by_row, other_medians))
        remaining = {row: energy for row, energy in by_row.items() if row not in reasons}
        if remaining:
            reasons.update(_find_outliers(remaining, get_surface, _get_max_binding(numbers)))
    return {row: f"implausible energy: {reason}" for row, reason in reasons.items()}


def _count_atoms(numbers: Sequence[int]) -> tuple[int, int, int]:
    """Return the counts of hydrogen, carbon and other atoms."""
    hydrogen_count = numbers.count(1)
    carbon_count = numbers.count(6)
    return hydrogen_count, carbon_count, len(numbers) - hydrogen_count - carbon_count


def _get_max_binding(numbers: Sequence[int]) -> float:
    """Return the largest plausible binding energy of an adsorbate with the atomic `numbers`.

    An overlayer binds through every atom, whereas an atom that is bonded to carbon contributes little.
    """
    hydrogen_count, carbon_count, other_count = _count_atoms(numbers)
    return MAX_DEVIATION_EV + max(
        0.0, EV_PER_HEAVY_ATOM * (other_count - carbon_count) + BINDING_EV_PER_HYDROGEN * hydrogen_count
    )


def _get_physical_range(numbers: Sequence[int], reaction: Reaction) -> tuple[float, float]:
    """Return the lowest and the highest plausible adsorption energy relative to `reaction`."""
    hydrogen_count, carbon_count, other_count = _count_atoms(numbers)
    formation = EV_PER_HEAVY_ATOM * (carbon_count + other_count) + FORMATION_EV_PER_HYDROGEN * hydrogen_count
    custom_amount = sum(abs(amount) for gas, amount in reaction.gases.items() if gas not in STANDARD_GASES)
    shift = SHIFT_EV_PER_CUSTOM_GAS * custom_amount
    return -_get_max_binding(numbers) - shift, MAX_DEVIATION_EV + formation + shift


def _find_out_of_range(energies: Energies, lower: float, upper: float) -> Iterator[tuple[int, str]]:
    for row, energy in energies.items():
        if not lower <= energy <= upper:
            yield row, f"{energy:.2f} eV is outside the physical range of {lower:.0f} to {upper:.0f} eV"


def _find_unconfirmed(energies: Energies, other_medians: Sequence[float]) -> Iterator[tuple[int, str]]:
    """Compare with the other adsorbates, unless the reference scatters those as well."""
    center = get_median(other_medians or [0.0])
    near_count = sum(abs(median - center) <= MAX_UNCONFIRMED_EV / 2 for median in other_medians)
    for row, energy in energies.items():
        if abs(energy - center) > MAX_UNCONFIRMED_EV and near_count >= 0.75 * len(other_medians):
            yield row, f"{energy:.2f} eV is not confirmed by a second result for this adsorbate"


def _find_outliers(
    energies: Energies, get_surface: Callable[[int], str | None], max_deviation: float
) -> Iterator[tuple[int, str]]:
    """Each surface counts once in the median, since a wrong clean slab shifts all of its candidates."""
    by_surface = defaultdict(list)
    for row, energy in energies.items():
        by_surface[get_surface(row)].append(energy)
    center = get_median([get_median(values) for values in by_surface.values()])
    for row, energy in energies.items():
        if abs(energy - center) > max_deviation:
            yield row, f"{energy:.2f} eV is over {max_deviation:.0f} eV from this adsorbate's median"
