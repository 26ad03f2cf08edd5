"""The posterior of `gp-potential`, whose kernel is a sum with amplitudes that vary between candidates."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.sampling.pathwise import gen_kernel_features

from catsieve.surrogates.gp_head import create_matern_kernel
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import FOURIER_FEATURE_COUNT, Posterior, Prior
from catsieve.surrogates.potential_encoder import compute_exponential_kernel

PRIOR_SLOPE = 0.9  # of the DFT energy in the potential's, at a fixed composition


class PotentialPosterior(Posterior):
    """A `Posterior` that needs no label.

    `Prior.block_sizes` divides the kernel inputs. Each block but the last has an exponential kernel, scaled
    by its column of `PoolFeatures.amplitudes`. The last block has linear terms with standard normal effects.
    Its first term is `Prior.slope_std` times the potential's energy. `PoolFeatures.member_energies` has two
    columns: the prior mean that the potential gives, and the networks' energy.
    """

    def __init__(self, prior: Prior, pool_features: PoolFeatures, *labels: Any) -> None:
        super().__init__(prior, pool_features, *labels)
        slope_terms = self._split_blocks(self.label_features)[-1][:, 0].double()
        slope = PRIOR_SLOPE + prior.slope_std * slope_terms @ self.label_weights[:, 1]
        self.potential_weight = float(slope.clamp(0, 1))

    def _split_prior_means(self, features: PoolFeatures) -> tuple[torch.Tensor, torch.Tensor]:
        potential_means, network_energies = features.member_energies.T
        return potential_means, network_energies - potential_means

    def _compute_kernel(self, first: PoolFeatures, second: PoolFeatures, dtype: torch.dtype) -> torch.Tensor:
        return compute_block_kernel(
            self._split_blocks(first),
            self._split_blocks(second),
            _get_amplitudes(first),
            _get_amplitudes(second),
        ).to(dtype)

    def _compute_kernel_variances(self, features: PoolFeatures) -> torch.Tensor:
        linear_terms = self._split_blocks(features)[-1]
        return _get_amplitudes(features)[:, :-1].square().sum(dim=1) + linear_terms.square().sum(dim=1)

    def _sample_kernel(self, sample_count: int) -> Callable[[PoolFeatures], torch.Tensor]:
        *kernel_sizes, linear_size = self.prior.block_sizes
        feature_count = FOURIER_FEATURE_COUNT // len(kernel_sizes)
        kernel = create_matern_kernel(self.prior.smoothness)
        fourier_maps = [gen_kernel_features(kernel, size, feature_count) for size in kernel_sizes]
        weights = torch.randn(len(kernel_sizes) * feature_count + linear_size, sample_count)

        def evaluate_samples(features: PoolFeatures) -> torch.Tensor:
            blocks = self._split_blocks(features)
            terms = [
                fourier_map(block) * amplitude[:, None]
                for fourier_map, block, amplitude in zip(
                    fourier_maps, blocks, _get_amplitudes(features).T, strict=False
                )
            ]
            return torch.cat([*terms, blocks[-1]], dim=1) @ weights

        return evaluate_samples

    def _compute_noise_variances(self, features: PoolFeatures) -> torch.Tensor:
        return _get_amplitudes(features)[:, -1].double().square()

    def _split_blocks(self, features: PoolFeatures) -> tuple[torch.Tensor, ...]:
        return features.kernel_inputs.split(list(self.prior.block_sizes), dim=1)


def compute_block_kernel(
    first_blocks: tuple[torch.Tensor, ...],
    second_blocks: tuple[torch.Tensor, ...],
    first_amplitudes: torch.Tensor,
    second_amplitudes: torch.Tensor,
) -> torch.Tensor:
    """Return the (first, second) kernel that `PotentialPosterior` describes, in eV²."""
    covariance = first_blocks[-1] @ second_blocks[-1].T
    for index in range(len(first_blocks) - 1):
        correlation = compute_exponential_kernel(first_blocks[index], second_blocks[index])
        covariance.addcmul_(correlation, first_amplitudes[:, index].outer(second_amplitudes[:, index]))
    return covariance


def _get_amplitudes(features: PoolFeatures) -> torch.Tensor:
    assert features.amplitudes is not None
    return features.amplitudes
