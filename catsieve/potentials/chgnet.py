"""The pretrained CHGNet potential. Importing this module imports torch."""

import warnings
from typing import Any

from chgnet.model import CHGNetCalculator


class ChgnetForceCalculator(CHGNetCalculator):
    """Computes energies and forces only: no stress, magnetic moments or gradients of the weights."""

    def __init__(self, **parameters: Any) -> None:
        super().__init__(**parameters)
        self.model.requires_grad_(False)

    def calculate(
        self, atoms: Any = None, properties: Any = None, system_changes: Any = None, task: Any = "ef"
    ) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Converting a tensor")  # harmless, and raised inside CHGNet
            super().calculate(atoms, properties, system_changes, task)
