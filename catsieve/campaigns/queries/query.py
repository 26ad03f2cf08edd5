"""A query, from its options to the selected rows of a campaign's result tables.

Conditions such as `dopant=Ni` and `energy<-1.5` are parsed, and never evaluated as code.
"""

import logging
import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.records import STATES
from catsieve.campaigns.config import format_unknown_value
from catsieve.campaigns.fuzzy_matching import find_equivalent_spellings, suggest_spelling
from catsieve.campaigns.queries.tables import TABLE_NAMES, ResultTables
from catsieve.core.errors import InputError

IS_ASCENDING_BY_SORT = {
    "rank": True,
    "uncertainty": False,
    "priority": False,
    "energy": True,
    "order": True,
    "potential_energy": True,
    "estimated_energy": True,
    "force_calls": False,
}
STEP_COLUMN_BY_SORT = {"rank": "predicted", "uncertainty": "sigma", "energy": "energy"}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# The first operator ends the key, since a SMILES value may contain others.
CONDITION_PATTERN = re.compile(r"(.+?)(<=|>=|!=|<|>|=)(.*)", re.DOTALL)

Where = Mapping[str, Any] | Sequence[str] | str

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Query:
    """Which rows of a campaign to return, and in what order.

    Attributes:
        by: The table: "candidate", "group" or "step".
        sort: A key of `IS_ASCENDING_BY_SORT`, or for steps, of `STEP_COLUMN_BY_SORT`.
        where: One condition, a list of them, or a mapping from keys to accepted values.
        top: The maximum number of rows, or None for all.

    Raises:
        InputError: If `by` or `sort` is unknown.
    """

    by: str = "candidate"
    sort: str = "rank"
    where: Where | None = None
    top: int | None = None

    def __post_init__(self) -> None:
        _check_choice("by", self.by, TABLE_NAMES)
        _check_choice("sort", self.sort, STEP_COLUMN_BY_SORT if self.by == "step" else IS_ASCENDING_BY_SORT)

    @classmethod
    def from_options(
        cls,
        objective: ObjectiveConfig,
        by: str | None,
        sort: str,
        state: str | None,
        where: Where | None,
        top: int | None,
    ) -> Query:
        """Return the query for the options of `Campaign.query`.

        `by` defaults to what `objective` ranks, or to candidates if `state` is given. `state` replaces any
        state that `where` requires.
        """
        default_table = "candidate" if state else objective.rank
        return cls(by or default_table, sort, replace_state_condition(where, state), top)


class Condition(NamedTuple):
    """A test on one column. The `values` of "=" are alternatives, and all others must hold together."""

    key: str
    operator: str
    values: list[str]  # "" stands for a missing value


def run_query(tables: ResultTables, query: Query) -> pd.DataFrame:
    """Return the rows of `tables` that `query` selects. Of the candidates, only those are built.

    Returns:
        The rows, with a fresh index. `attrs["matching"]` is their number before `query.top` was applied.

    Raises:
        InputError: If a condition is malformed, or names an unknown column or state.
    """
    is_match = _compute_match_mask(tables, query.by, parse_conditions(query.where))
    if query.by == "step" and tables.steps.empty:
        log.warning("There are no steps: they need a minima-hopping campaign with both sides of a reaction")
    keys = _compute_sort_keys(tables, query)
    if is_match.all():
        indices = argsort_smallest(keys, query.top)
    else:
        indices = np.flatnonzero(is_match)[argsort_smallest(keys[is_match], query.top)]
    rows = tables.get_rows(query.by, indices).reset_index(drop=True)
    rows.attrs["matching"] = int(np.count_nonzero(is_match))
    return rows


def argsort_smallest(keys: np.ndarray, count: int | None) -> np.ndarray:
    """Return the first `count` indices of a stable argsort of `keys`, or all for None. NaN comes last."""
    if count is None or not 0 < count < len(keys):
        return np.argsort(keys, kind="stable")[:count]
    last_key = np.partition(keys, count - 1)[count - 1]
    is_tied = np.isnan(keys) if np.isnan(last_key) else keys == last_key
    is_smaller = ~is_tied if np.isnan(last_key) else keys < last_key
    smaller_indices = np.flatnonzero(is_smaller)
    tied_indices = np.flatnonzero(is_tied)[: count - len(smaller_indices)]
    return np.append(smaller_indices[np.argsort(keys[smaller_indices], kind="stable")], tied_indices)


def parse_conditions(where: Where | None) -> list[Condition]:
    """Return one condition for each key and operator in `where`. A row must meet them all.

    Raises:
        InputError: If a condition is malformed, or names an unknown state.
    """
    values_by_test: dict[tuple[str, str], list[str]] = {}
    if isinstance(where, Mapping):
        values_by_test = {(key, "="): _format_values(key, values) for key, values in where.items()}
    else:
        for key, symbol, value in map(_split_condition, _to_list(where or [])):
            values_by_test.setdefault((key, symbol), []).append(value)
    for state in (*values_by_test.get(("state", "="), ()), *values_by_test.get(("state", "!="), ())):
        _check_choice("state", state, STATES)
    return [Condition(key, symbol, values) for (key, symbol), values in values_by_test.items()]


def replace_state_condition(where: Where | None, state: str | None) -> Where:
    """Return `where`, with `state` in place of any state that it requires. None leaves it unchanged."""
    if not state:
        return where or {}
    if isinstance(where, Mapping):
        return {**where, "state": state}
    others = [text for text in _to_list(where or []) if _split_condition(text)[:2] != ("state", "=")]
    return [*others, f"state={state}"]


def evaluate_condition(column: pd.Series, condition: Condition, has_smiles: bool = False) -> np.ndarray:
    """Return a mask of the entries of `column` that meet `condition`.

    A value that no entry has is tried in other spellings, and is logged if it still matches nothing.

    Args:
        column: The values of `condition.key`.
        condition: The test.
        has_smiles: Whether adsorbates are named by SMILES.

    Raises:
        InputError: If a comparison is applied to text, or its value is not a number.
    """
    if condition.operator in COMPARISONS:
        return _evaluate_comparison(column, condition)
    is_equal = _is_any_of(column, condition.values)
    if condition.key != "state":  # states are validated, so one that no row has is not a typo
        for text in condition.values:
            if text and not _is_any_of(column[is_equal], [text]).any():
                is_equal |= _is_any_of(column, _correct_spelling(column, condition.key, text, has_smiles))
    return is_equal if condition.operator == "=" else ~is_equal


def _compute_sort_keys(tables: ResultTables, query: Query) -> np.ndarray:
    """Return a key for every row of the table `query.by`, to sort in ascending order."""
    lacks_model = tables.predictions is None and query.sort in ("uncertainty", "priority")
    if lacks_model:
        log.warning("There is no model yet, so these rows are not in the order of their %s", query.sort)
    # Rank keys avoid the full sort that ranks need, and also order the rows that get no rank.
    if query.sort == "rank" and query.by == "candidate":
        return tables.ranking.rank_keys
    if query.sort == "rank" and query.by == "group":
        return tables.compute_group_rank_keys()
    name = (
        STEP_COLUMN_BY_SORT[query.sort] if query.by == "step" or query.sort == "uncertainty" else query.sort
    )
    column = tables.get_column(query.by, name)
    values = column.values.to_numpy(float, na_value=np.nan)[column.codes]
    keys = values if IS_ASCENDING_BY_SORT[query.sort] else -values
    # Without a model, whatever is not calculated is the least certain.
    return np.where(np.isnan(keys), -np.inf, keys) if lacks_model else keys


def _compute_match_mask(tables: ResultTables, table_name: str, conditions: list[Condition]) -> np.ndarray:
    """Return a mask of the rows of a table that meet all `conditions`.

    A group meets conditions on candidate columns if one of its candidates does. A candidate meets conditions
    on group columns if its group does.
    """
    column_names = tables.get_column_names(table_name)
    related_table = {"candidate": "group", "group": "candidate"}.get(table_name, table_name)
    has_smiles = "smiles" in column_names or "smiles" in tables.columns.names
    own_conditions = [condition for condition in conditions if condition.key in column_names]
    related_conditions = [condition for condition in conditions if condition.key not in column_names]
    for condition in related_conditions:
        _check_choice("where", condition.key, [*column_names, *tables.get_column_names(related_table)])

    def evaluate_all(name: str, table_conditions: list[Condition]) -> np.ndarray:
        mask = np.ones(tables.count_rows(name), bool)
        for condition in table_conditions:
            values, codes = tables.get_column(name, condition.key)
            mask &= evaluate_condition(values, condition, has_smiles)[codes]
        return mask

    is_match = evaluate_all(table_name, own_conditions)
    if not related_conditions:
        return is_match
    is_related_match = evaluate_all(related_table, related_conditions)
    if table_name == "candidate":
        return is_match & tables.grouping.broadcast(is_related_match)
    has_match = tables.grouping.reduce(np.logical_or, is_related_match)
    # Searches without a candidate come after the pool's groups.
    return is_match & np.pad(has_match, (0, len(is_match) - len(has_match)))


def _check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(format_unknown_value(option, value, choices))


def _split_condition(text: str) -> tuple[str, str, str]:
    """Return the key, the operator and the value of a condition."""
    match = CONDITION_PATTERN.fullmatch(text.strip()) if isinstance(text, str) else None
    if not match:
        raise InputError(
            f"--where {text}: write KEY=VALUE or a comparison, as in --where dopant=Ni --where 'energy<-1.5'"
            " (a shell needs the quotes)"
        )
    return match[1].strip(), match[2], match[3].strip()


def _to_list(value: Any) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _format_values(key: str, values: Any) -> list[str]:
    """Return one or several `values` as text. Three Miller indices make one facet."""
    texts = ["" if value is None else str(value) for value in _to_list(values)]
    is_miller = key == "facet" and len(texts) == 3 and all(re.fullmatch(r"-?\d", text) for text in texts)
    return ["".join(texts)] if is_miller else texts


def _parse_number(text: str) -> float:
    """Return the number in `text`, or NaN."""
    try:
        return float(text.replace("−", "-"))
    except ValueError:
        return math.nan


def _is_any_of(column: pd.Series, texts: list[str]) -> np.ndarray:
    """Return a mask of the entries that equal one of `texts`: "3" equals 3, and "" a missing value."""
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        is_equal = column.isin([number for number in map(_parse_number, texts) if not math.isnan(number)])
    elif isinstance(column.dtype, pd.StringDtype):
        is_equal = column.isin(texts)
    else:
        is_equal = column.astype(str).isin(texts) & column.notna()
    if "" in texts:
        is_equal |= column.isna()
    return is_equal.to_numpy(bool, copy=True)


def _correct_spelling(column: pd.Series, key: str, text: str, has_smiles: bool) -> list[str]:
    """Return the one value of `column` that `text` is a spelling of. Otherwise log a fix, and return none."""
    known_values = [str(value) for value in column.dropna().unique()]
    spellings = find_equivalent_spellings(key, text, known_values, has_smiles)
    if len(spellings) == 1:
        return spellings
    if text.startswith(("<", ">", "!=")):
        fix = f"to compare, give the text '{key}{text}'"
    elif "," in text and any(part.strip() in known_values for part in text.split(",")):
        fix = "give each value a condition of its own"
    elif spellings:
        fix = f"write {' or '.join(spellings)}"
    else:
        fix = suggest_spelling(text, known_values)
    log.warning("No row has %s=%r; %s", key, text, fix)
    return []


def _evaluate_comparison(column: pd.Series, condition: Condition) -> np.ndarray:
    key, symbol, texts = condition
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    has_numbers = not np.isnan(numbers).all()
    if not has_numbers and column.notna().any():
        raise InputError(f"--where {key}{symbol}{texts[0]}: {key} holds text; compare it with = or !=")
    mask = np.ones(len(column), bool)
    for text in texts:
        limit = _parse_number(text)
        if math.isnan(limit):
            raise InputError(
                f"--where {key}{symbol}{text}: write one number after {symbol}, such as -1.5,"
                " and give each condition on its own"
            )
        mask &= COMPARISONS[symbol](numbers, limit)
    if not has_numbers:
        log.warning("No row has a value for %s, so none meets %s%s%s", key, key, symbol, texts[0])
    return mask
