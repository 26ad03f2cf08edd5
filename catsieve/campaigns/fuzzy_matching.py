"""Matches a value that a user typed to the values that a campaign holds."""

import heapq
import re
from collections.abc import Collection

from catsieve.campaigns.config import suggest_correction
from catsieve.core.errors import InputError

MAX_LISTED_VALUES = 12  # in a message
MAX_COMPARED_VALUES = 200  # by the slow similarity measure of `suggest_correction`
MAX_COMPARED_LENGTH = 100  # characters of the typed value, in the trigram prefilter
BOOLEAN_SPELLINGS = {"yes": "true", "1": "true", "no": "false", "0": "false"}


def find_equivalent_spellings(
    key: str, text: str, known_values: Collection[str], has_smiles: bool = False
) -> list[str]:
    """Return those of `known_values` that are another spelling of `text`.

    Args:
        key: The column's name. Facets ignore punctuation, SMILES are canonicalized, and others ignore case.
        text: The value as typed.
        known_values: The column's distinct values.
        has_smiles: Whether adsorbates are named by SMILES.
    """
    text = text.removeprefix("=").strip()  # from key==value
    if text in known_values:
        return [text]
    if key == "smiles" or (has_smiles and key in ("adsorbate", "reactant")):
        return _match_smiles(text, known_values)
    normalized = _normalize_value(key, text)
    if set(known_values) <= {"True", "False"}:
        normalized = BOOLEAN_SPELLINGS.get(normalized, normalized)
    return [value for value in known_values if _normalize_value(key, value) == normalized]


def suggest_spelling(text: str, known_values: Collection[str]) -> str:
    """Return the fix for a mistyped `text`. It is short and fast even among a million `known_values`."""
    values = [value for value in known_values if value]
    if not values:
        return "there are none yet"
    if len(values) <= MAX_LISTED_VALUES:
        return suggest_correction(text, values)
    trigrams = {text[start : start + 3].casefold() for start in range(len(text[:MAX_COMPARED_LENGTH]))}

    def compute_similarity(value: str) -> tuple[int, int]:
        shared_trigram_count = sum(map(value.casefold().__contains__, trigrams))
        return shared_trigram_count, -abs(len(value) - len(text))

    suggestion = suggest_correction(text, heapq.nlargest(MAX_COMPARED_VALUES, values, compute_similarity))
    has_close_match = suggestion.endswith("?")
    return suggestion if has_close_match else f"there are {len(values)}, such as {', '.join(values[:3])}"


def _match_smiles(text: str, known_values: Collection[str]) -> list[str]:
    """Return the canonical form of `text` if it is known. Case matters: benzene is not cyclohexane."""
    from catsieve.structures.smiles import canonicalize_smiles  # RDKit is slow to import

    try:
        canonical = canonicalize_smiles(text)
    except InputError:
        return []
    return [canonical] if canonical in known_values else []


def _normalize_value(key: str, text: str) -> str:
    return re.sub(r"[\s,_()\[\]{}]", "", text.replace("−", "-")) if key == "facet" else text.casefold()
