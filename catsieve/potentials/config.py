"""The [potential] section."""

from typing import Any

from pydantic import Field

from catsieve.core.config import Section


class PotentialConfig(Section):
    model: str = Field(
        "auto",
        min_length=1,
        description='"auto" ("tensornet" for a DFT code, otherwise "none"), "none", "tensornet", "chgnet", '
        '"gfn1-xtb", "gfn2-xtb", a model directory, or the import path of an ASE calculator',
    )
    fine_tune: bool = Field(True, description="Train a TensorNet on the campaign's DFT energies and forces")
    parameters: dict[str, Any] = Field(
        default_factory=dict, description="The keyword arguments of an ASE calculator"
    )
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
        description='Where a TensorNet runs: "cpu", "cuda", "cuda:1", or "auto" for a GPU if there is one',
    )
