"""The `[surrogate]` config section."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr, ValidationInfo, model_validator

from catsieve.core.config import ConfigPath, Section
from catsieve.core.errors import InputError
from catsieve.core.plugins import load_plugin

DEFAULT_ENSEMBLE_SIZE = 5
Z90 = 1.645  # the half-width of the 90% normal interval, in sigmas
MODEL_FILE = "model.safetensors"
NETWORK_MODELS = ("gp-mpnn", "ensemble", "lcg-mpnn")
SMILES_MODELS = ("gp-smiles", "mol2vec-ols", "mol2vec-lda", "mol2vec-pls")

BuiltInModel = Literal[
    "auto", "gp-mpnn", "ensemble", "lcg-mpnn", "gp-potential", "gp-hybrid", "gp-smiles", "mol2vec-ols",
    "mol2vec-lda", "mol2vec-pls",
]  # fmt: skip
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+[:.][\w.]+$")]


class LcgConfig(Section):
    """The hyperparameters of `lcg-mpnn`. The defaults are the published model's."""

    shells: PositiveInt = Field(2, le=10, description="Number of neighbor shells around the adsorbate")
    margin: float = Field(
        0.5, ge=0, le=2, description="Atoms bond if their distance minus both covalent radii is less (Å)"
    )
    atom_features: Literal["classes", "properties"] = Field(
        "classes", description="Embed an atom by its class, or by its element's properties"
    )
    adsorption_distances: bool = Field(True, description="Include length in an adsorbate bond's class")
    lattice_distances: bool = Field(True, description="Include length in a slab bond's class")
    width: PositiveInt = Field(32, le=512, description="Size of an atom's state vector; at most 512")
    steps: PositiveInt = Field(9, le=100, description="Number of message-passing steps")
    dropout: float = Field(0.1, ge=0, lt=1, description="Dropout probability of the messages in training")
    readout: Literal["set2set", "sum", "max", "min"] = Field(
        "set2set", description="How the atom states are pooled into one vector"
    )
    layers: tuple[Annotated[PositiveInt, Field(le=4096)], ...] = Field(
        (256, 32, 256), min_length=1, max_length=16, description="Widths of the dense layers"
    )
    learning_rate: PositiveFloat = Field(1e-3, description="Adam's learning rate")
    batch: int = Field(70, ge=2, description="Number of graphs in a training step")


class SurrogateConfig(Section):
    """Which surrogate to fit, and how."""

    model: BuiltInModel | ImportPath = Field(
        "auto",
        description='A built-in model, or your own as "my_module:MyModel". "auto" is gp-potential'
        " with a potential, else gp-hybrid for minima hopping, and otherwise gp-mpnn",
    )
    head: Literal["gp", "ensemble"] | None = Field(
        None, description="The source of lcg-mpnn's uncertainty. By default a Gaussian process"
    )
    members: int | None = Field(
        None, ge=1, le=64, description="Number of networks. By default 1, or 5 for an ensemble"
    )
    epochs: PositiveFloat | None = Field(
        None, description="Training epochs in each fit. By default set by the number of labels"
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="The device that runs the networks")
    start_from: ConfigPath | None = Field(
        None, description="The directory of a trained model or of an earlier campaign"
    )
    lcg: LcgConfig = Field(LcgConfig(), description="The hyperparameters of lcg-mpnn")
    options: dict[str, Any] = Field({}, description="Keyword arguments for your own model's class")

    _config_directory: Path | None = PrivateAttr(None)  # searched for a plug-in's module

    @property
    def is_plugin(self) -> bool:
        """Whether `model` is the import path of a user's class."""
        return self.model not in get_args(BuiltInModel)

    @property
    def has_gp_head(self) -> bool:
        """Whether a Gaussian process, rather than an ensemble alone, gives the uncertainty."""
        return "ensemble" not in (self.model, self.head)

    @property
    def identity_settings(self) -> dict[str, Any]:
        """The settings that must match for one model to replace another."""
        return self.model_dump(exclude={"device", "start_from", "epochs"})

    def resolve_model(
        self, metadata_columns: Container[str], has_geometries: bool = True, is_prerelaxed: bool = False
    ) -> Self:
        """Return the config with `model = "auto"` replaced by the default for the candidates.

        Args:
            metadata_columns: The column names of the candidates' metadata.
            has_geometries: False for a table of SMILES.
            is_prerelaxed: Whether the candidates have pre-relaxations.
        """
        if self.model != "auto":
            return self
        is_from_search = "smiles" in metadata_columns and "cheap_energy" in metadata_columns
        if is_prerelaxed:
            return self.model_copy(update={"model": "gp-potential"})
        if has_geometries and not is_from_search:
            return self.model_copy(update={"model": "gp-mpnn"})
        model = "gp-hybrid" if has_geometries else "gp-smiles"
        return self.model_copy(update={"model": model, "members": None, "epochs": None})

    def create_plugin(self) -> Any:
        """Return a new, unfitted instance of the user's model.

        Raises:
            InputError: If `model` cannot be imported, rejects `options`, or lacks `fit` or `predict`.
        """
        directory = self._config_directory or Path.cwd()
        factory = load_plugin(self.model, directory, "surrogate.model", "my_module:MyModel")
        try:
            model = factory(**self.options)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"surrogate.options: {self.model} rejects them ({error}); correct the options"
            ) from error
        if not all(callable(getattr(model, method, None)) for method in ("fit", "predict")):
            raise InputError(
                f"surrogate.model: give {self.model} the methods fit(structures, energies) and"
                " predict(structures), which returns energies and sigmas"
            )
        return model

    @model_validator(mode="after")
    def _check_consistency(self, info: ValidationInfo) -> Self:
        if self.model != "lcg-mpnn" and (self.head or self.lcg != LcgConfig()):
            raise ValueError('head and lcg belong to model = "lcg-mpnn"; set that model, or remove them')
        if self.model not in ("auto", "gp-potential", *NETWORK_MODELS) and (self.members or self.epochs):
            raise ValueError(f"{self.model} has no networks; remove members and epochs")
        if self.options and not self.is_plugin:
            raise ValueError('options are for your own model; set model = "my_module:MyModel" or remove them')
        if self.is_plugin:
            self._config_directory = (info.context or {}).get("config_directory", self._config_directory)
        return self
