"""The Muon optimizer: momentum with orthogonalized matrix updates. It needs far fewer steps than Adam alone.

Torch's implementation works in bfloat16, one matrix at a time, which is slow on most CPUs.
"""

from collections import defaultdict

import torch
from torch import nn

BLOCK_ROW_COUNT = 64  # rows that are orthogonalized together; the cost is quadratic in this
NEWTON_SCHULZ_STEP_COUNT = 5


class Muon(torch.optim.Optimizer):
    """Optimizes the 2-D parameters `matrices`, batched by shape, with decoupled `weight_decay`."""

    def __init__(self, matrices: list[nn.Parameter], learning_rate: float, weight_decay: float) -> None:
        matrices_by_shape: dict[torch.Size, list[torch.Tensor]] = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        groups = [
            {"params": parameters, "momentum": torch.zeros_like(torch.stack(parameters))}
            for parameters in matrices_by_shape.values()
        ]
        super().__init__(groups, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every matrix from its gradient, with Nesterov momentum."""
        for group in self.param_groups:
            gradients = torch.stack([matrix.grad for matrix in group["params"]])
            momentum = group["momentum"].lerp_(gradients, 0.1)
            updates = _orthogonalize(gradients.lerp(momentum, 0.9))
            for matrix, update in zip(group["params"], updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Apply Newton-Schulz iterations to a batch of shape (matrices, rows, columns)."""
    row_count, column_count = matrices.shape[1:]
    if row_count > BLOCK_ROW_COUNT and row_count % BLOCK_ROW_COUNT == 0:
        return _orthogonalize(matrices.reshape(-1, BLOCK_ROW_COUNT, column_count)).reshape(matrices.shape)
    if row_count > column_count:
        return _orthogonalize(matrices.mT).mT * (row_count / column_count) ** 0.5
    estimate = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-9)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = estimate @ estimate.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        estimate = torch.baddbmm(estimate, polynomial, estimate, beta=3.4445)
    return estimate
