"""Potentials outside a campaign: for `train`, `evaluate` and `predict`, and as an ASE calculator."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from catsieve.core.errors import InputError
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME, TENSORNET_NAME
from catsieve.potentials.sources import PotentialSource, resolve_potential


def load_calculator(model: str | Path = TENSORNET_NAME, device: str = "auto") -> Any:
    """Return a potential as an ASE calculator of energies (eV) and forces (eV/Å).

    Args:
        model: A value of `potential.model`, such as the directory that `Campaign.save_potential` wrote. By
            default, the pretrained TensorNet, which is downloaded once.
        device: "auto", "cpu" or "cuda".

    Raises:
        InputError: If `model` names no usable potential.
    """
    source = find_potential(TENSORNET_NAME if model == "auto" else model, device)
    if source is None:
        raise InputError(f'model: "none" is not a potential; name one, such as "{TENSORNET_NAME}"')
    return source.build_calculator()


def find_potential(model: str | Path | None, device: str = "auto") -> PotentialSource | None:
    """Return the potential that `model`, a value of `potential.model`, names from the current directory.

    Raises:
        InputError: If it cannot be used.
    """
    try:
        config = PotentialConfig(model="none" if model is None else str(model), device=device)
        return resolve_potential(config, Path.cwd(), is_dft=True)
    except ValidationError as error:
        raise InputError(f"potential: {model!r} on the device {device!r} is not valid; correct it") from error


def find_training_potential(
    record: Mapping[str, Any], model: str | Path | None, device: str
) -> PotentialSource:
    """Return the potential that a saved model was trained with.

    Args:
        record: That potential's stored `PotentialSource`.
        model: Where the user says that it is now; by default, where it was.
        device: "auto", "cpu" or "cuda".

    Raises:
        InputError: If it is missing, or its weights or code differ.
    """
    trained = PotentialSource.from_record(record)
    subject = f"the model was trained with the potential {trained.label}"
    fix = "name it with --potential (potential= in Python)"
    if model is None and trained.parameters:  # a model file must not choose the arguments of a function
        raise InputError(f"{subject} and its parameters; {fix}")
    directory = Path(trained.directory)
    if model is not None:
        directory = Path.cwd()
    elif trained.calculator:
        model = trained.calculator
    else:
        model = (
            TENSORNET_NAME if trained.label == DEFAULT_MODEL_NAME and not directory.is_dir() else directory
        )
    parameters = trained.parameters if str(model) == trained.calculator else {}
    try:
        config = PotentialConfig(model=str(model), parameters=parameters, device=device)
        source = resolve_potential(config, directory if directory.is_dir() else Path.cwd(), is_dft=True)
    except InputError as error:
        raise InputError(f"{subject}, which is missing ({error}); restore it, or {fix}") from error
    if source is None or source.fingerprint != trained.fingerprint:
        raise InputError(f"{subject}, and {model} has other weights or code; {fix}, or train the model again")
    return source
