"""A pool's pre-relaxations, as model inputs. A row without one is all padding."""

import json
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from catsieve.structures.pool import Placement, Pool
from catsieve.surrogates.descriptors import compute_descriptors
from catsieve.surrogates.site_clusters import ModelInputs, build_site_clusters


class RelaxationSummary(NamedTuple):
    """The columns of the input "prerelaxation", each of shape (candidates,)."""

    potential_id: torch.Tensor  # from `compute_potential_id`; 0 without a pre-relaxation, or if it failed
    energy: torch.Tensor  # eV
    energy_drop: torch.Tensor  # eV, from the start
    adsorbate_shift: torch.Tensor  # Å, the root-mean-square displacement along the surface
    slab_shift: torch.Tensor  # Å, the largest displacement of a slab atom
    is_suspect: torch.Tensor  # 1 if unconverged or anomalous


def compute_potential_id(pool: Pool) -> int:
    """Return a positive number that identifies the potential of `pool` and its references."""
    identity = [pool.potential_fingerprint, pool.potential_record.get("references")]
    return zlib.crc32(json.dumps(identity, sort_keys=True).encode()) + 1


def get_potential_energies(pool: Pool) -> torch.Tensor:
    """Return each candidate's pre-relaxed energy in eV; infinite if it has none."""
    energies = np.full(len(pool), np.inf)
    energies[list(pool.prerelaxations)] = [entry.energy for entry in pool.prerelaxations.values()]
    return torch.from_numpy(np.where(np.isnan(energies), np.inf, energies))


def build_potential_inputs(pool: Pool) -> ModelInputs:
    """Return the inputs that the pre-relaxations of `pool` give.

    Returns:
        These tensors, of shape (candidates, columns):

        prerelaxation    the columns of `RelaxationSummary`
        relaxed site     the site descriptors at the relaxed geometry, then the potential's features there
        feature changes  `Prerelaxation.feature_changes`
    """
    rows = get_potential_energies(pool).isfinite().nonzero()[:, 0]
    summaries = torch.zeros(len(pool), len(RelaxationSummary._fields), dtype=torch.double)
    if not len(rows):
        return {"prerelaxation": summaries}
    relaxed_pool = pool.take(rows.numpy())
    entries = [pool.prerelaxations[row] for row in rows.tolist()]
    starts = [pool.placements[index] for index in relaxed_pool.table["placement"]]

    ends = []
    slab_displacements = np.zeros((len(rows), max(len(pool.slabs[start.slab]) for start in starts) + 1, 3))
    records = []
    for start, entry, displacements in zip(starts, entries, slab_displacements, strict=True):
        slab_positions = pool.slabs[start.slab].positions
        slab_size = len(slab_positions)
        ends.append(Placement(start.slab, start.numbers, entry.positions[slab_size:]))
        displacements[:slab_size] = entry.positions[:slab_size] - slab_positions
        squared_shift = np.square(ends[-1].positions - start.positions)[:, :2].sum() / len(start.numbers)
        is_suspect = not entry.is_converged or entry.anomaly is not None
        records.append((entry.energy, entry.start_energy - entry.energy, squared_shift**0.5, is_suspect))
    energies, energy_drops, adsorbate_shifts, suspect_flags = torch.tensor(records, dtype=torch.double).T
    summary = RelaxationSummary(
        potential_id=torch.full_like(energies, compute_potential_id(pool)),
        energy=energies,
        energy_drop=energy_drops.nan_to_num().clamp(min=0),
        adsorbate_shift=adsorbate_shifts,
        slab_shift=torch.from_numpy(slab_displacements).norm(dim=2).amax(dim=1),
        is_suspect=suspect_flags,
    )
    summaries[rows] = torch.stack(summary, dim=1)

    # The templates select the neighbors, which is far faster than a search in every relaxed slab.
    table = relaxed_pool.table.assign(placement=range(len(rows)))
    clusters = build_site_clusters(replace(relaxed_pool, placements=ends, table=table))
    slab_atoms = clusters["atom"].where(clusters["adsorbate"] == 0, -1)  # the last displacement is zero
    clusters["positions"] += torch.from_numpy(slab_displacements)[
        torch.arange(len(rows))[:, None], slab_atoms
    ]

    features = torch.from_numpy(np.array([entry.features for entry in entries], np.float32))
    changes = torch.from_numpy(np.array([entry.feature_changes for entry in entries], np.float32))
    inputs = {"prerelaxation": summaries}
    sites = torch.cat([compute_descriptors(clusters), features], dim=1)
    for key, values in {"relaxed site": sites, "feature changes": changes}.items():
        inputs[key] = values.new_zeros(len(pool), values.shape[1]).index_copy_(
            0, rows, values.nan_to_num(0, 0, 0)
        )
    return inputs
