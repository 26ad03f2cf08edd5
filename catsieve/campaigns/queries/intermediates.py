"""Results of a minima-hopping campaign: its searches, its reaction steps, and cheap energies against DFT.

`candidates` and `groups` are whole tables of `ResultTables`, metadata included. RDKit and gensim are slow to
load, so the functions that need them import them.
"""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from ase.data import chemical_symbols

from catsieve.candidates.config import MinimaHoppingConfig
from catsieve.core.errors import InputError
from catsieve.core.former_defaults import fill_former_defaults
from catsieve.core.job_kinds import ADSORBED, JOB_KINDS, SEARCH
from catsieve.loop.source_sync import get_adsorbate_numbers
from catsieve.storage.candidate_state import SAME_MINIMUM_TOLERANCE_EV
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import read_pool

SEARCH_COLUMNS = ["surface", "adsorbate", "formula", "search", "search_reason", "saturated"]
SUMMARY_COLUMNS = ["smiles", "improved", "improved_by", "spearman"]
STEP_COLUMNS = ["surface", "reaction", "reactant", "products", "bond", "energy", "predicted", "sigma"]
STEP_COLUMNS += ["reaction_class", "pc1", "pc2"]
FOLD_COUNT = 10  # for cross-validating the offsets of the cheap energies

log = logging.getLogger(__name__)


def has_searches(stored_config: Mapping[str, Any]) -> bool:
    """Return whether a session's `stored_config` gets its candidates from minima hopping."""
    return stored_config.get("candidates", {}).get("source") == "minima-hopping"


def build_search_table(store: Store) -> pd.DataFrame:
    """Return the searches of the campaign in `store` by group name, whether or not they have candidates.

    `search` is the job's state, or "waiting". The table is empty for other kinds of campaign.
    """
    sessions = store.read_sessions()
    rows = (
        _read_searches(store, sessions[-1].config) if sessions and has_searches(sessions[-1].config) else {}
    )
    index = pd.Index(list(rows), name="group", dtype=object)
    return pd.DataFrame(list(rows.values()), index, SEARCH_COLUMNS).astype({"saturated": "boolean"})


def build_intermediate_columns(store: Store, candidates: pd.DataFrame) -> pd.DataFrame:
    """Return `build_search_table(store)` with a summary of each group's `candidates`.

    Returns:
        A table by group name, which is empty for other kinds of campaign. Its columns include:

        search       "waiting", "running", "done" or "failed", with `search_reason`
        saturated    whether the search had stopped finding new minima
        minima       the number of candidates
        smiles       of the lowest calculated geometry, after relaxation
        improved     whether a later pick was lower than the first round: "no", "same SMILES" or "new SMILES"
        improved_by  by how much, in eV
        spearman     the rank correlation of the cheap energies with the calculated ones
    """
    table = build_search_table(store)
    if table.empty:
        return pd.DataFrame(index=table.index)
    table["minima"] = candidates["group"].value_counts().reindex(table.index, fill_value=0)
    initial_names = {
        pick.name for pick in store.read_picks() if pick.reason in ("first round", "initial design")
    }
    calculated = candidates.dropna(subset="energy").sort_values("energy", kind="stable")
    rows = {
        name: _summarize_group(store, group, initial_names) for name, group in calculated.groupby("group")
    }
    summaries = pd.DataFrame(list(rows.values()), pd.Index(list(rows), dtype=object), SUMMARY_COLUMNS)
    return table.join(summaries.astype({"improved_by": float, "spearman": float}))


def build_step_table(store: Store, groups: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each elementary step on each surface of the campaign in `store`.

    A step's energy, in eV, is its products' minus its reactant's, each adsorbed alone in its lowest geometry
    according to `groups`. The per-element references cancel. `energy` is NaN until every species has a
    settled minimum, and `sigma` treats the errors of different species as independent.
    """
    searches = build_search_table(store)
    if searches.empty:
        return pd.DataFrame(columns=STEP_COLUMNS)
    from catsieve.structures.reaction_network import find_steps_among
    from catsieve.surrogates.smiles.mol2vec import classify_reactions

    steps = find_steps_among(list(searches["adsorbate"].unique()))
    if not steps:
        return pd.DataFrame(columns=STEP_COLUMNS)
    classifications = classify_reactions(steps).to_dict("records")
    minima = groups.assign(energy=groups["energy"].where(groups["settled"])).set_index("group")
    minima = minima.reindex(searches.index, columns=["energy", "predicted", "sigma"])
    rows = []
    for surface, surface_searches in searches.groupby("surface", sort=False):
        surface_minima = minima.loc[surface_searches.index].to_numpy(float)
        minima_by_species = dict(zip(surface_searches["adsorbate"], surface_minima, strict=True))
        for step, classification in zip(steps, classifications, strict=True):
            coefficients = {**Counter(step.products), step.reactant: -1}
            if not coefficients.keys() <= minima_by_species.keys():
                continue
            terms = np.array([factor * minima_by_species[name] for name, factor in coefficients.items()])
            energy, predicted = terms[:, :2].sum(axis=0)
            row = {
                "surface": surface,
                "reaction": f"{step.reactant} -> {' + '.join(step.products)}",
                "reactant": step.reactant,
                "products": ".".join(step.products),
                "bond": step.bond,
                "energy": energy,
                "predicted": predicted,
                "sigma": np.linalg.norm(terms[:, 2]),
            }
            rows.append(row | classification)
    return pd.DataFrame(rows, columns=STEP_COLUMNS)


def evaluate_cheap_energies(store: Store, candidates: pd.DataFrame) -> dict[str, Any]:
    """Compare the cheap energies of `candidates` with their calculated ones. `store` gives the adsorbates.

    Cheap energies have no gas reference, so each element gets a fitted offset.

    Returns:
        An empty dict until a candidate has both energies. A value that the data does not determine is None.

        calculations    the number of candidates with both energies
        offsets         eV for each atom of an element, to add to the cheap energy
        mae             of the aligned energies in eV, each with offsets fitted without its intermediate
        spearman        the rank correlation of the aligned energies with the calculated ones
        group_spearman  its mean within groups, which measures how well geometries are ordered
    """
    if "cheap_energy" not in candidates:
        return {}
    pairs = candidates.dropna(subset=["energy", "cheap_energy"])
    if pairs.empty:
        return {}
    compositions = _count_elements(store, pairs)
    counts = compositions.to_numpy()
    differences = (pairs["energy"] - pairs["cheap_energy"]).to_numpy(float)

    folds = pd.factorize(pairs["adsorbate"], sort=True)[0] % FOLD_COUNT
    held_out_offsets = np.full(len(pairs), np.nan)
    for fold in np.unique(folds):
        is_test = folds == fold
        held_out_offsets[is_test] = _predict_offsets(counts[~is_test], differences[~is_test], counts[is_test])

    element_offsets = _predict_offsets(counts, differences, np.eye(counts.shape[1]))
    aligned = pairs["cheap_energy"] + _predict_offsets(counts, differences, counts)
    correlations = [
        compute_spearman(rows["cheap_energy"], rows["energy"]) for _, rows in pairs.groupby("group")
    ]
    return {
        "calculations": len(pairs),
        "offsets": dict(zip(compositions.columns, map(_to_optional, element_offsets), strict=True)),
        "mae": _to_optional(pd.Series(held_out_offsets - differences).abs().mean()),
        "spearman": _to_optional(compute_spearman(aligned, pairs["energy"])),
        "group_spearman": _to_optional(pd.Series(correlations).mean()),
    }


def compute_aligned_energies(store: Store, candidates: pd.DataFrame) -> pd.Series:
    """Return the cheap energies of `candidates` in eV, on the references of the campaign in `store`.

    An energy is NaN where the results do not determine its offset.
    """
    if "cheap_energy" not in candidates or candidates.empty:
        return pd.Series(np.nan, candidates.index)
    counts = _count_elements(store, candidates).to_numpy()
    cheap_energies = candidates["cheap_energy"].astype(float)
    differences = (candidates["energy"] - cheap_energies).to_numpy(float)
    has_both = np.isfinite(differences)
    return cheap_energies + _predict_offsets(counts[has_both], differences[has_both], counts)


def compute_spearman(cheap: pd.Series, calculated: pd.Series) -> float:
    """Return the rank correlation of `cheap` and `calculated`; NaN unless each has two distinct values."""
    if min(cheap.nunique(), calculated.nunique()) < 2:
        return np.nan
    return float(cheap.rank().corr(calculated.rank()))


def _read_searches(store: Store, stored_config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the columns of each search by group name: those that are configured, then any others."""
    from catsieve.structures.smiles import get_smiles_formula

    configured = _list_configured_searches(json.dumps(stored_config["candidates"]))
    rows = {columns["group"]: columns | {"search": "waiting"} for columns in configured}
    for key, result in store.read_results().items():
        role, name = key
        if JOB_KINDS[role] is not SEARCH:
            continue
        if name not in rows:  # it has been removed from the config
            smiles = store.read_job(key).task["smiles"]
            formula = get_smiles_formula(smiles)
            surface = name.removesuffix(f"_{formula}_{smiles}")
            rows[name] = {"surface": surface, "adsorbate": smiles, "formula": formula}
        rows[name]["search"] = result.state if result else "running"
        if result:
            rows[name]["search_reason"] = result.reason
            rows[name]["saturated"] = store.read_result(key).facts.get("saturated")
    return rows


@lru_cache(maxsize=4)
def _list_configured_searches(section_json: str) -> list[dict[str, Any]]:
    """Return the columns of each search of a `[candidates]` section. The store lacks those not submitted."""
    from catsieve.candidates.hopping.source import MinimaHoppingSource

    stored_section = fill_former_defaults(json.loads(section_json), "candidates")
    section = {key: value for key, value in stored_section.items() if key in MinimaHoppingConfig.model_fields}
    try:
        source = MinimaHoppingSource(MinimaHoppingConfig.model_validate(section), seed=0)
        return [group.columns for group in source.space.groups]
    except InputError as error:  # results stay readable after the input files are removed
        log.warning("searches that have not started are not listed: %s", error)
        return []


def _summarize_group(store: Store, calculated: pd.DataFrame, initial_names: set[str]) -> dict[str, Any]:
    """Return `SUMMARY_COLUMNS` for one group's `calculated` candidates, which come lowest first."""
    best = calculated.iloc[0]
    smiles = _identify_relaxed_smiles(store, best)
    summary = {
        "smiles": smiles,
        "spearman": compute_spearman(calculated["cheap_energy"], calculated["energy"]),
    }
    initial = calculated[calculated["name"].isin(initial_names)]
    if initial.empty:
        return summary
    improvement = initial["energy"].iat[0] - best["energy"]
    if improvement <= SAME_MINIMUM_TOLERANCE_EV:
        return summary | {"improved": "no", "improved_by": 0.0}
    has_same_smiles = smiles == _identify_relaxed_smiles(store, initial.iloc[0])
    return summary | {
        "improved": "same SMILES" if has_same_smiles else "new SMILES",
        "improved_by": improvement,
    }


def _identify_relaxed_smiles(store: Store, candidate: pd.Series) -> str | None:
    """Return the SMILES after relaxation. DFT may have changed the binding mode that the search found."""
    from catsieve.structures.smiles import count_smiles_atoms, identify_adsorbate

    relaxed = store.read_result(ADSORBED.get_key(candidate["name"])).atoms
    identity = identify_adsorbate(relaxed, count_smiles_atoms(candidate["adsorbate"])) if relaxed else None
    return identity.smiles if identity else None


def _predict_offsets(counts: np.ndarray, differences: np.ndarray, target_counts: np.ndarray) -> np.ndarray:
    """Fit per-element offsets by least squares, and return the total offset of each target composition.

    Args:
        counts: The training compositions, (pairs, elements).
        differences: Calculated minus cheap energies in eV, (pairs,).
        target_counts: (targets, elements). One that is no linear combination of `counts` gets NaN.
    """
    combinations = target_counts @ np.linalg.pinv(counts)
    is_determined = np.isclose(combinations @ counts, target_counts).all(axis=1)
    return np.where(is_determined, combinations @ differences, np.nan)


def _count_elements(store: Store, candidates: pd.DataFrame) -> pd.DataFrame:
    """Return the number of atoms of each element in each candidate's adsorbate."""
    numbers_by_adsorbate = get_adsorbate_numbers(read_pool(store))
    counts = {
        adsorbate: Counter(chemical_symbols[number] for number in numbers_by_adsorbate[adsorbate])
        for adsorbate in set(candidates["adsorbate"])
    }
    table = pd.DataFrame.from_dict(counts, orient="index").fillna(0.0).sort_index(axis=1)
    return table.loc[candidates["adsorbate"]].astype(float)


def _to_optional(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
