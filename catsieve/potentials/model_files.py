"""TensorNet model directories: their two layouts, and the download of the default weights. No torch."""

import hashlib
import json
import os
import urllib.request
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import pydantic
from pydantic import ConfigDict, PositiveFloat, PositiveInt

from catsieve.core.errors import InputError
from catsieve.core.files import get_cache_directory, write_atomically

TENSORNET_NAME = "tensornet"  # in a config
# A string, so that torch is imported only by a process that evaluates the network.
TENSORNET_LOADER = "catsieve.potentials.tensornet_potential:load_potential"

FORMAT_VERSION = 1
DESCRIPTION_NAME = "potential.json"
WEIGHTS_NAME = "potential.safetensors"
MATGL_DESCRIPTION_NAME = "model.json"
MATGL_WEIGHTS_NAME = "state.pt"

DEFAULT_MODEL_NAME = "TensorNet-MatPES-PBE-v2025.1-PES"
DEFAULT_MODEL_URL = (
    "https://raw.githubusercontent.com/materialsvirtuallab/matgl/"
    f"e9cde2291acd0b4c4a342428e7dd5e4d596b7bf9/pretrained_models/{DEFAULT_MODEL_NAME}"
)
DEFAULT_MODEL_DIGESTS = {
    MATGL_DESCRIPTION_NAME: "cf7d1db6c89da617245021a8fde16fb79db5bc06f7b6e11ee837f06eb32137d8",
    MATGL_WEIGHTS_NAME: "d2dfa51a65d23a47fd935eb0628177d2a1088584562091ef3350ce3a002fce6a",
}
WEIGHTS_VARIABLE = "CATSIEVE_WEIGHTS"  # a directory or a mirror's URL, in place of DEFAULT_MODEL_URL
DOWNLOAD_TIMEOUT_SECONDS = 5.0  # for connecting, and for each read

# The only values of these MatGL settings that the network implements.
MATGL_MODEL_SETTINGS = {
    "@class": "TensorNet",
    "@model_version": 1,  # version 2, from MatGL 3 on, has the same weight names but reverses the edges
    "@module": "matgl.models._tensornet_pyg",
    "calc_repuls": False,
    "rbf_type": "SphericalBessel",
    "use_smooth": True,
    "activation_type": "swish",
    "equivariance_invariance_group": "O(3)",
    "is_intensive": False,
    "include_state": False,
    "ntargets": 1,
}


@pydantic.dataclasses.dataclass(frozen=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class Architecture:
    """The sizes of a TensorNet. The field names are keys of `potential.json`."""

    elements: tuple[str, ...]
    channel_count: PositiveInt = 128
    layer_count: PositiveInt = 2
    bessel_count: PositiveInt = 3
    cutoff: PositiveFloat = 5.0  # Å

    def find_unsupported(self, symbols: Iterable[str]) -> list[str]:
        """Return those of the element `symbols` that are not among `elements`, sorted."""
        return sorted(set(symbols) - set(self.elements))


@dataclass(frozen=True)
class ModelFiles:
    """A model directory, in catsieve's layout or in that of MatGL 2."""

    architecture: Architecture
    weights_path: Path

    def compute_fingerprint(self) -> str:
        """Return a digest of the architecture and the weights, which does not depend on their location."""
        description = json.dumps(asdict(self.architecture)).encode()
        return hashlib.sha256(description + self.weights_path.read_bytes()).hexdigest()[:16]


def read_model_files(directory: Path) -> ModelFiles:
    """Read the description of the model in `directory`.

    Raises:
        InputError: If it holds no model, or one that the network would misread.
    """
    is_matgl = not (directory / DESCRIPTION_NAME).is_file()
    description_path = directory / (MATGL_DESCRIPTION_NAME if is_matgl else DESCRIPTION_NAME)
    weights_path = directory / (MATGL_WEIGHTS_NAME if is_matgl else WEIGHTS_NAME)
    if not (description_path.is_file() and weights_path.is_file()):
        raise InputError(
            f"{directory} is not a model directory: it needs {DESCRIPTION_NAME} and {WEIGHTS_NAME}, "
            f"or MatGL's {MATGL_DESCRIPTION_NAME} and {MATGL_WEIGHTS_NAME}"
        )
    try:
        description = json.loads(description_path.read_bytes())
        architecture = _parse_matgl_description(description) if is_matgl else _parse_description(description)
    except InputError as error:
        raise InputError(f"{description_path}: {error}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{description_path} does not describe a TensorNet potential ({error!r})") from None
    return ModelFiles(architecture, weights_path)


def write_description(architecture: Architecture, directory: Path) -> None:
    """Write the `potential.json` of a model into `directory`."""
    description = {"format": FORMAT_VERSION, "architecture": asdict(architecture)}
    with write_atomically(directory / DESCRIPTION_NAME) as path:
        path.write_text(json.dumps(description))


def fetch_default_model() -> Path:
    """Return the directory of the default model, after downloading what the cache lacks.

    Raises:
        InputError: If a file cannot be read, downloaded or cached, or has the wrong SHA-256 digest.
    """
    location = os.environ.get(WEIGHTS_VARIABLE) or DEFAULT_MODEL_URL
    is_remote = location.startswith(("http://", "https://"))
    cache_directory = get_cache_directory() / "potentials" / DEFAULT_MODEL_NAME
    directory = cache_directory if is_remote else Path(location).expanduser()
    for name, digest in DEFAULT_MODEL_DIGESTS.items():
        path = directory / name
        try:
            if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == digest:
                continue
            if not is_remote:
                raise ValueError("the file is missing or has another SHA-256 digest")
            _download_file(f"{location.rstrip('/')}/{name}", digest, path)
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(
                f"cannot get {name} from {location} ({error}): copy {' and '.join(DEFAULT_MODEL_DIGESTS)} "
                f"from {DEFAULT_MODEL_URL}/ into a directory, and set {WEIGHTS_VARIABLE} to it"
            ) from error
    return directory.resolve()


def _download_file(url: str, digest: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
        content = response.read()
    if hashlib.sha256(content).hexdigest() != digest:
        raise ValueError(f"its SHA-256 digest is not {digest}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def _parse_description(description: dict[str, Any]) -> Architecture:
    if description["format"] != FORMAT_VERSION:
        raise InputError(f"it has format {description['format']}, not {FORMAT_VERSION}: upgrade catsieve")
    return Architecture(**description["architecture"])


def _parse_matgl_description(description: dict[str, Any]) -> Architecture:
    model = description["kwargs"]["model"]
    settings = model["init_args"]
    actual = settings | description["kwargs"] | model
    for key, value in MATGL_MODEL_SETTINGS.items():
        if actual.get(key, False) != value:
            raise InputError(
                f"{key} is {actual.get(key)!r}, but catsieve reads only MatGL 2 models with {value!r}: "
                "name the import path of an ASE calculator for this model instead"
            )
    return Architecture(
        settings["element_types"],
        settings["units"],
        settings["nblocks"],
        settings["max_n"],
        settings["cutoff"],
    )
