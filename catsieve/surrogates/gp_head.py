"""The Gaussian-process head: a Matérn kernel on descriptors and learned features, and its robust noise."""

import math
from typing import NamedTuple

import gpytorch
import torch
from botorch.models.gpytorch import GPyTorchModel
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood

SMOOTHNESS = 1.5  # the Matérn kernel's nu
MAX_HEAD_TUNING_LABELS = 1000
HEAD_TUNING_STEP_COUNT = 24
HEAD_LEARNING_RATE = 0.12
LEARNED_COMPONENT_COUNT = 16  # principal components of the learned features that enter the kernel
MIN_NOISE_VARIANCE = 1e-3
PRIOR_LOG_NOISE_VARIANCE = -2.5


class HeadFit(NamedTuple):
    """The result of `fit_head`. The variances are in the targets' units, squared."""

    parameters: dict[str, torch.Tensor]  # for `compute_kernel_inputs`; the model file stores these keys
    signal_variance: float
    noise_variance: float


class DescriptorGP(gpytorch.models.ExactGP, GPyTorchModel):
    """A zero-mean Matérn process with one relevance (inverse lengthscale) for each descriptor."""

    _num_outputs = 1

    def __init__(self, descriptors: torch.Tensor, targets: torch.Tensor) -> None:
        likelihood = FixedNoiseGaussianLikelihood(torch.full_like(targets, MIN_NOISE_VARIANCE))
        super().__init__(descriptors, targets, likelihood)
        self.log_relevance = torch.nn.Parameter(torch.zeros(descriptors.shape[1]))
        self.kernel = ScaleKernel(create_matern_kernel(SMOOTHNESS)).initialize(outputscale=1.0)

    def forward(self, descriptors: torch.Tensor) -> MultivariateNormal:
        covariance = self.kernel(descriptors * self.log_relevance.exp())
        return MultivariateNormal(descriptors.new_zeros(len(descriptors)), covariance)


def create_matern_kernel(smoothness: float) -> MaternKernel:
    """Return a Matérn kernel with nu = `smoothness` and a fixed lengthscale of 1."""
    return MaternKernel(nu=smoothness).initialize(lengthscale=1.0).requires_grad_(False)


def compute_descriptor_scale(descriptors: torch.Tensor) -> torch.Tensor:
    """Return a factor for each column of `descriptors` that puts typical rows about one lengthscale apart."""
    # The floor keeps a column that is constant so far, and places any new value of it far away.
    return 0.6 / math.sqrt(descriptors.shape[1]) / (descriptors.std(dim=0, correction=0) + 0.05)


def fit_head(
    descriptors: torch.Tensor,
    learned_features: torch.Tensor,
    targets: torch.Tensor,
    learned_weight: float,
) -> HeadFit:
    """Fit the head's hyperparameters on at most MAX_HEAD_TUNING_LABELS labels.

    The networks were trained on these labels, so the likelihood would overrate their features. Only the
    descriptors' relevances are therefore fitted.

    Args:
        descriptors: (labels, descriptors).
        learned_features: (labels, features), from the networks.
        targets: (labels,), standardized energies.
        learned_weight: The learned features' spread in the kernel, relative to the descriptors'.
    """
    center = descriptors.mean(dim=0)
    scale = compute_descriptor_scale(descriptors)
    scaled_descriptors = (descriptors - center) * scale
    relevance, signal_variance, noise_variance = _maximize_marginal_likelihood(
        scaled_descriptors, targets.float()
    )
    descriptor_spread = (scaled_descriptors * relevance).square().sum(dim=1).mean().sqrt()

    learned_center = learned_features.mean(dim=0)
    _, singular_values, axes = torch.linalg.svd(learned_features - learned_center, full_matrices=False)
    learned_spread = singular_values[:LEARNED_COMPONENT_COUNT].norm() / math.sqrt(len(learned_features))
    components = axes[:LEARNED_COMPONENT_COUNT].T
    projection = components * learned_weight * descriptor_spread / (learned_spread + 1e-3)
    parameters = {
        "centre": center,
        "scale": scale * relevance,
        "learned_centre": learned_center,
        "projection": projection.contiguous(),
    }
    return HeadFit(parameters, signal_variance, noise_variance)


def compute_kernel_inputs(
    head: dict[str, torch.Tensor], descriptors: torch.Tensor, learned_features: torch.Tensor
) -> torch.Tensor:
    """Return `descriptors` and `learned_features` in lengthscale units. `head` is `HeadFit.parameters`."""
    scaled_descriptors = (descriptors - head["centre"]) * head["scale"]
    projected_features = (learned_features - head["learned_centre"]) @ head["projection"]
    return torch.cat([scaled_descriptors, projected_features], dim=1)


def compute_outlier_variances(
    cholesky_factor: torch.Tensor, targets: torch.Tensor, outlier_variances: torch.Tensor
) -> torch.Tensor:
    """Return extra noise variance for labels with large leave-one-out residuals.

    An example is an adsorbate that moved to another site during its relaxation.

    Args:
        cholesky_factor: (labels, labels), of the labels' covariance, noise included.
        targets: (labels,), centered.
        outlier_variances: The extra variances that this covariance already includes.
    """
    precision = torch.cholesky_inverse(cholesky_factor)
    residuals = precision @ targets / precision.diag()
    expected_variances = 1 / precision.diag() - outlier_variances
    return 0.15 * (residuals**2 - 2 * expected_variances).clamp(min=0)


def update_student_t_variances(
    precision: torch.Tensor,
    targets: torch.Tensor,
    noise_variances: torch.Tensor,
    prior_variance: float | torch.Tensor,
    degrees_of_freedom: float,
) -> torch.Tensor:
    """Return each label's noise variance after one expectation-maximization step for Student-t noise.

    Args:
        precision: (labels, labels), the inverse of the covariance with `noise_variances` on its diagonal.
        targets: (labels,), centered.
        noise_variances: (labels,), from the previous step.
        prior_variance: The squared scale of the Student-t distribution, for all labels or for each.
        degrees_of_freedom: Of the Student-t distribution.
    """
    residuals = noise_variances * (precision @ targets)
    posterior_variances = noise_variances - noise_variances**2 * precision.diag()
    return (degrees_of_freedom * prior_variance + residuals**2 + posterior_variances) / (
        degrees_of_freedom + 1
    )


def _maximize_marginal_likelihood(
    descriptors: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, float, float]:
    """Return the relevances, signal variance and noise variance, fitted under log-normal priors."""
    model = DescriptorGP(descriptors, targets)
    outlier_variances = torch.zeros_like(targets)
    log_noise = torch.tensor(PRIOR_LOG_NOISE_VARIANCE, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), log_noise], HEAD_LEARNING_RATE)
    marginal_likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    with gpytorch.settings.max_cholesky_size(len(targets)):
        for step in range(HEAD_TUNING_STEP_COUNT):
            prior = model(descriptors)
            noise_variances = log_noise.exp() + MIN_NOISE_VARIANCE + outlier_variances
            log_likelihood = len(targets) * marginal_likelihood(prior, targets, noise=noise_variances)
            log_variances = torch.stack(
                [log_noise - PRIOR_LOG_NOISE_VARIANCE, model.kernel.outputscale.log()]
            )
            log_deviations = torch.cat([model.log_relevance, log_variances])
            optimizer.zero_grad()
            (log_deviations.square().sum() / 2 - log_likelihood).backward()
            optimizer.step()
            if step % 6 == 2:
                covariance = (prior.covariance_matrix + noise_variances.diag()).detach().double()
                outlier_variances = compute_outlier_variances(
                    torch.linalg.cholesky(covariance), targets.double(), outlier_variances
                ).float()
    with torch.no_grad():
        noise_variance = log_noise.exp() + MIN_NOISE_VARIANCE
        return model.log_relevance.exp(), float(model.kernel.outputscale), float(noise_variance)
