"""The networks of `gp-potential`: pretrained on the potential's energies, then fine-tuned on the labels.

From thousands of pre-relaxations a network learns where a start relaxes to, which a few hundred labels cannot
teach. It reads only the start, so it can also learn where DFT reaches another minimum than the potential.
"""

import copy
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import safetensors.torch
import torch
from safetensors import SafetensorError

from catsieve.core.files import get_cache_directory, write_atomically
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.ensemble import Ensemble
from catsieve.surrogates.mpnn import MpnnArchitecture, SiteNetwork
from catsieve.surrogates.network_surrogate import resolve_device, run_ensemble
from catsieve.surrogates.potential_encoder import (
    PotentialEncoder,
    build_sample_inputs,
    count_elements,
    fit_median_offsets,
)
from catsieve.surrogates.site_clusters import PER_ATOM_KEYS, ModelInputs
from catsieve.surrogates.surrogate import FitRequest, Tensors

MIN_PRETRAINING_ROW_COUNT = 2000
MIN_FINE_TUNING_LABEL_COUNT = 60
# Atoms over all epochs. A million take about 50 s on one core.
PRETRAINING_ATOM_COUNT = 1.6e6
MAX_FINE_TUNING_ATOM_COUNT = 0.4e6
FINE_TUNING_EPOCH_COUNT = 25
MIN_FINE_TUNING_EPOCH_COUNT = 5
FINE_TUNING_RATE_FACTOR = 0.35  # a higher learning rate forgets more of the pretraining
CACHE_VERSION = 1  # raise it when the same inputs would give another network


@dataclass(frozen=True, eq=False)
class PotentialNetworks:
    """Networks that predict the energy less `EncodedRows.baseline` and the element `offsets`, in eV."""

    pretrained: Ensemble  # of one member
    fine_tuned: Ensemble
    offsets: torch.Tensor

    @classmethod
    def fit(cls, request: FitRequest, encoder: PotentialEncoder, pretrained: Ensemble) -> Self:
        """Fine-tune copies of `pretrained` on the labels of `request`."""
        inputs, energies, _ = request.labels
        clusters = _select_clusters(inputs)
        element_counts = count_elements(inputs)
        deviations = torch.tensor(energies) - encoder.compute_baseline(inputs)
        offsets = fit_median_offsets(
            element_counts, deviations - run_ensemble(pretrained, clusters).energies[:, 0]
        )
        epochs = min(FINE_TUNING_EPOCH_COUNT, MAX_FINE_TUNING_ATOM_COUNT / clusters["weight"].numel())
        epochs = request.config.epochs or max(epochs, MIN_FINE_TUNING_EPOCH_COUNT)
        ensemble = Ensemble(copy.deepcopy(pretrained[0]) for _ in range(request.config.members or 1))
        targets = deviations - element_counts @ offsets
        ensemble.fit(
            MpnnArchitecture(),
            clusters,
            targets,
            epochs,
            request.seed,
            request.cancel_event,
            FINE_TUNING_RATE_FACTOR,
        )
        return cls(pretrained, ensemble, offsets)

    def predict_deviations(self, inputs: ModelInputs) -> torch.Tensor:
        """Return the (candidates,) energies of `inputs` minus `EncodedRows.baseline`, in eV."""
        energies = run_ensemble(self.fine_tuned, _select_clusters(inputs)).energies.mean(dim=1)
        return energies + (count_elements(inputs) @ self.offsets).float()

    def measure_pretraining_error(self, inputs: ModelInputs, encoder: PotentialEncoder) -> float:
        """Return the mean absolute error in eV with which the pretrained network reproduces the potential."""
        predicted = run_ensemble(self.pretrained, _select_clusters(inputs)).energies[:, 0]
        return float((predicted - encoder.encode(inputs).deviation).abs().mean())

    def to_sections(self) -> dict[str, Tensors]:
        """Return the tensors by their section of the model file."""
        return {
            "pretrained": self.pretrained.state_dict(),
            "fine-tuned": self.fine_tuned.state_dict(),
            "networks": {"offsets": self.offsets, "members": torch.tensor([len(self.fine_tuned)])},
        }

    @classmethod
    def from_sections(cls, sections: dict[str, Tensors], config: SurrogateConfig) -> Self:
        """Invert `to_sections`, onto the device of `config`."""
        return cls(
            pretrained=_load_ensemble(sections["pretrained"], 1, config),
            fine_tuned=_load_ensemble(sections["fine-tuned"], int(sections["networks"]["members"]), config),
            offsets=sections["networks"]["offsets"],
        )


def pretrain_network(request: FitRequest, pool: Pool, encoder: PotentialEncoder) -> Ensemble:
    """Train a network on the plausible pre-relaxations of `pool`, or read it from the cache."""
    inputs = build_sample_inputs(pool)
    rows = encoder.encode(inputs)
    is_plausible = ~(rows.is_too_high | rows.is_too_low)
    clusters = {key: tensor[is_plausible] for key, tensor in _select_clusters(inputs).items()}
    targets = rows.deviation[is_plausible]
    epochs = PRETRAINING_ATOM_COUNT / clusters["weight"].numel()

    # The key has the potential's own energies, because the targets depend on the CPU's rounding.
    content = safetensors.torch.save({key: inputs[key] for key in ("numbers", "atom")})
    content += repr((CACHE_VERSION, epochs, pool.potential_fingerprint)).encode()
    content += inputs["prerelaxation"][:, 1].numpy().tobytes()
    path = get_cache_directory() / "networks" / f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
    with suppress(OSError, SafetensorError):
        return _load_ensemble(safetensors.torch.load_file(path), 1, request.config)

    ensemble = Ensemble.create(MpnnArchitecture(), clusters, 1, seed=0).to(resolve_device(request.config))
    ensemble.fit(MpnnArchitecture(), clusters, targets, epochs, 0, request.cancel_event)
    if not request.cancel_event.is_set():
        with suppress(OSError):  # the cache only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(safetensors.torch.save(ensemble.state_dict()))
    return ensemble


def _select_clusters(inputs: ModelInputs) -> ModelInputs:
    return {key: inputs[key] for key in PER_ATOM_KEYS}


def _load_ensemble(state: Tensors, member_count: int, config: SurrogateConfig) -> Ensemble:
    with torch.random.fork_rng(devices=[]):
        ensemble = Ensemble(SiteNetwork() for _ in range(member_count))
    ensemble.load_state_dict(state)
    return ensemble.to(resolve_device(config)).eval()
