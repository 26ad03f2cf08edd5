"""Limits on the size of a candidate space. They are checked on estimates, before the space is built."""

from catsieve.core.errors import InputError, format_estimate

MAX_CANDIDATE_COUNT = 5_000_000
MAX_SEARCH_COUNT = 20_000
MAX_BULK_ATOM_COUNT = 2000
MAX_SLAB_ATOM_COUNT = 5000
MAX_TOTAL_ATOM_COUNT = 1_000_000  # summed over all undoped slabs


def check_candidate_count(count: float) -> None:
    """Raise InputError if the estimated `count` exceeds MAX_CANDIDATE_COUNT."""
    if count > MAX_CANDIDATE_COUNT:
        raise InputError(
            f"the space has about {format_estimate(count)} candidates or more, above the limit of"
            f" {MAX_CANDIDATE_COUNT:,}; lower candidates.max_index, repeat or image_distance, or shorten"
            " candidates.miller, slabs, dopants or adsorbates"
        )


def check_search_count(count: float) -> None:
    """Raise InputError if the estimated `count` exceeds MAX_SEARCH_COUNT."""
    if count > MAX_SEARCH_COUNT:
        raise InputError(
            f"the space has about {format_estimate(count)} searches or more, above the limit of"
            f" {MAX_SEARCH_COUNT:,}; lower candidates.depth or max_index, or shorten"
            " candidates.intermediates, miller or dopants"
        )


def check_slab_size(name: str, atom_count: int) -> None:
    """Raise InputError if the `atom_count` of the slab `name` exceeds MAX_SLAB_ATOM_COUNT."""
    if atom_count > MAX_SLAB_ATOM_COUNT:
        raise InputError(
            f"{name} would have {atom_count:,} atoms, above the limit of {MAX_SLAB_ATOM_COUNT:,}; lower"
            " candidates.image_distance, repeat, thickness, layers, max_index or the indices in miller"
        )


def check_total_atom_count(slab_count: float, atom_count: float) -> None:
    """Raise InputError if the total `atom_count` of `slab_count` slabs exceeds MAX_TOTAL_ATOM_COUNT."""
    if atom_count > MAX_TOTAL_ATOM_COUNT:
        raise InputError(
            f"the space has about {format_estimate(slab_count)} terminations with"
            f" {format_estimate(atom_count)} atoms in all, above the limit of {MAX_TOTAL_ATOM_COUNT:,} atoms;"
            " lower candidates.max_index, shorten candidates.miller, or for a rumpled crystal raise"
            " candidates.plane_tolerance"
        )
