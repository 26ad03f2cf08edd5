"""Fixed descriptors of a site cluster. The kernel relies on them while labels are too few for a network."""

import torch

from catsieve.surrogates.elements import COVALENT_RADIUS, ELEMENT_PROPERTIES, IS_METAL
from catsieve.surrogates.parallel import map_chunks
from catsieve.surrogates.site_clusters import ModelInputs, select_inputs

CHUNK_SIZE = 1024


def compute_descriptors(inputs: ModelInputs) -> torch.Tensor:
    """Return (candidates, 137) descriptors of the clusters in `inputs`.

    Each is of order one, and smooth in the positions.
    """
    chunks = map_chunks(
        lambda rows: _compute_chunk_descriptors(select_inputs(inputs, rows)),
        len(inputs["numbers"]),
        CHUNK_SIZE,
    )
    return torch.cat(chunks)


def compute_fingerprints(inputs: ModelInputs) -> torch.Tensor:
    """Return (candidates, 6) values that agree only for clusters in `inputs` that are symmetry-equivalent."""
    positions = inputs["positions"]
    frequencies = torch.arange(1.0, 4.0)
    phases = positions.norm(dim=-1, keepdim=True) * frequencies + positions[..., 2:] * frequencies.flip(0)
    amplitudes = inputs["weight"] * (inputs["numbers"].sqrt() + inputs["setting"].sum(dim=-1))
    return (amplitudes[..., None] * torch.cat([phases.cos(), phases.sin()], dim=-1)).sum(dim=1)


def expand_in_gaussians(values: torch.Tensor, low: float, high: float, count: int) -> torch.Tensor:
    """Return (count, *values.shape) Gaussian basis functions, with centers from `low` to `high`."""
    centers = torch.linspace(low, high, count, device=values.device).view(-1, *[1] * values.ndim)
    exponents = (values - centers).square_().mul_(-(((count - 1) / (high - low)) ** 2))
    return exponents.clamp_(min=-30).exp_()  # the clamp avoids slow denormal numbers


def _compute_chunk_descriptors(inputs: ModelInputs) -> torch.Tensor:
    # Einsum indices: n candidate, a adsorbate atom, i cluster atom, c channel, k basis function or rank.
    numbers = inputs["numbers"]
    positions = inputs["positions"]
    environments = inputs["setting"]
    properties = torch.tensor(ELEMENT_PROPERTIES).float()[numbers]
    radii = torch.tensor(COVALENT_RADIUS).float()[numbers]
    is_metal = torch.tensor(IS_METAL).float()[numbers]
    slab_weights = inputs["weight"] * (1 - inputs["adsorbate"])
    adsorbate_size = int(inputs["adsorbate"].sum(dim=1).max())
    adsorbate_mask = inputs["adsorbate"][:, :adsorbate_size]

    vectors = positions[:, None] - positions[:, :adsorbate_size, None]  # (n, a, i, 3)
    lengths = vectors.norm(dim=-1)
    lateral_distances = vectors[..., :2].norm(dim=-1)
    heights = vectors[..., 2]
    gaps = lengths - radii[:, None] - radii[:, :adsorbate_size, None]
    clearances = gaps.masked_fill(slab_weights[:, None] == 0, 9).amin(dim=2)
    clearances = clearances.masked_fill(adsorbate_mask == 0, 9)
    # An adsorbate atom's weight grows as its clearance from the surface shrinks.
    contact_weights = torch.softmax(-3 * clearances, dim=1) * adsorbate_mask
    pair_weights = contact_weights[..., None] * slab_weights[:, None]

    # Radial distributions of element properties.
    metal_mask = is_metal[..., None]
    metal_properties = properties[..., [1, 2, 3, 5, 8]] * metal_mask
    element_features = torch.cat([metal_mask, 1 - metal_mask, metal_properties, properties[..., 4:5]], dim=-1)
    radial_basis = torch.einsum("nai,knai->nik", pair_weights, expand_in_gaussians(lengths, 1.4, 4.6, 5))
    blocks = [torch.einsum("nic,nik->nck", element_features, radial_basis).flatten(1)]

    # Softmax-weighted means over four selections of slab atoms.
    atom_features = torch.cat(
        [element_features[..., 1:], environments * metal_mask, environments[..., :1] * (1 - metal_mask)],
        dim=-1,
    )
    pair_geometry = torch.stack([lateral_distances, heights, lengths], dim=-1)
    nonmetal_penalty = -10 * (1 - is_metal[:, None])
    coverage = environments[:, None, :, 4]
    selection_scores = (
        -2 * lengths,  # the nearest atoms
        nonmetal_penalty - 3 * gaps,  # the nearest metal atoms
        heights - lateral_distances**2 / 3,  # atoms that protrude below the adsorbate
        nonmetal_penalty - lateral_distances**2 / 8 - 1.5 * coverage,  # exposed metal that it could move to
    )
    log_slab_weights = slab_weights.clamp(min=1e-30).log()[:, None]
    for scores in selection_scores:
        attention = torch.softmax(scores + log_slab_weights, dim=2) * contact_weights[..., None]
        blocks += [
            torch.einsum("nai,nic->nc", attention, atom_features),
            torch.einsum("nai,naic->nc", attention, pair_geometry),
            attention.square().sum(dim=(1, 2))[:, None],
        ]

    # Distances to the nearest metal and nonmetal atoms.
    for element_mask, count in ((is_metal, 4), (1 - is_metal, 2)):
        is_excluded = (element_mask * slab_weights)[:, None] == 0
        sorted_lengths = lengths.masked_fill(is_excluded, 4).clamp(max=4).sort(dim=2).values
        blocks.append(torch.einsum("na,nak->nk", contact_weights, sorted_lengths[..., :count]))

    # The adsorbate's own atoms.
    bond_weights = torch.sigmoid((0.3 - gaps[..., :adsorbate_size]) / 0.1) * adsorbate_mask[:, None]
    bond_counts = bond_weights.sum(dim=2) - 1
    adsorbate_properties = [properties[:, :adsorbate_size, column] for column in (4, 6, 7)]
    adsorbate_features = torch.stack([adsorbate_mask, *adsorbate_properties, bond_counts / 2], dim=-1)
    adsorbate_features = adsorbate_features * adsorbate_mask[..., None]
    binding_weights = torch.sigmoid((0.5 - clearances) / 0.25)
    for weights in (adsorbate_mask, contact_weights, binding_weights):
        blocks.append(torch.einsum("na,nac->nc", weights, adsorbate_features))
    return torch.cat(blocks, dim=1)
