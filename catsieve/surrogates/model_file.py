"""A surrogate as one safetensors file: tensors named "section/key", and a JSON header.

Loading a model runs no code from the file.
"""

import json
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from catsieve.core.errors import InputError
from catsieve.core.files import write_atomically
from catsieve.surrogates.config import MODEL_FILE, SurrogateConfig
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import Prior
from catsieve.surrogates.registry import get_surrogate_class
from catsieve.surrogates.surrogate import Labels, Surrogate, Tensors

# Format 1 has only network models, without cheap energies or imported runs. Format 2 has no estimated labels.
FORMAT_VERSION = 3
HEADER_FIELD_BY_KEY = {
    "trained_on": "training_label_count",
    "sigma_scale": "sigma_scale",
    "added": "imported_label_count",
    "added_since": "new_imported_label_count",
    "potential": "potential_record",
}


def save_surrogate(model: Surrogate, directory: Path) -> None:
    """Write `model` atomically to MODEL_FILE in `directory`, which is created if needed.

    For a plug-in only the header is written, so that `load_surrogate` can explain why it cannot be loaded.
    """
    sections, header = model.get_state()
    tensors: Tensors = {}
    if not model.config.is_plugin:
        sections |= {
            "head": model.head,
            "alignment": model.alignment,
            "inputs": model.labels.inputs,
            "labelled": model.label_features.to_arrays(),
        }
        for section, section_tensors in sections.items():
            tensors |= {
                f"{section}/{key}": tensor.cpu().contiguous() for key, tensor in section_tensors.items()
            }
        tensors["energies"] = torch.tensor(model.labels.energies).contiguous()
        tensors["sigmas"] = torch.tensor(model.labels.sigmas).contiguous()
    header |= {
        "format": FORMAT_VERSION,
        "checksum": _compute_checksum(tensors),
        "config": model.config.model_dump(mode="json", exclude={"device", "start_from", "options"}),
        "prior": model.prior.to_record(),
    }
    header |= {key: getattr(model, field) for key, field in HEADER_FIELD_BY_KEY.items()}
    content = safetensors.torch.save(tensors, {"catsieve": json.dumps(header)})
    directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(directory / MODEL_FILE) as temporary_path:
        temporary_path.write_bytes(content)


def load_surrogate(directory: Path, device: str = "auto") -> Surrogate:
    """Read the model in `directory`, and move its networks to `device`.

    Raises:
        InputError: If the file is missing, damaged, from a newer release, or a plug-in's.
    """
    path = directory / MODEL_FILE
    if not path.is_file():
        raise InputError(
            f"{directory} holds no {MODEL_FILE}; give the directory of a trained model or of a campaign"
        )
    try:
        return _read_model(path, device)
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged or is not a catsieve model ({error}); copy it again, or retrain the model"
        ) from error


def _read_model(path: Path, device: str) -> Surrogate:
    with safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {})["catsieve"])
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    config = _read_config(header, path, device)
    if "checksum" in header and header["checksum"] != _compute_checksum(tensors):
        raise ValueError("its arrays do not match their checksum")

    sections: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        section, _, key = name.partition("/")
        sections[section][key] = tensor
    energies = tensors["energies"]
    sigmas = tensors.get("sigmas", torch.zeros_like(energies))  # older files hold no estimates
    model = get_surrogate_class(config).from_state(
        sections,
        header,
        config=config,
        prior=Prior.from_record(header["prior"]),
        labels=Labels(sections["inputs"], energies.numpy(), sigmas.numpy()),
        head=sections["head"],
        alignment=sections["alignment"],
        **{field: header[key] for key, field in HEADER_FIELD_BY_KEY.items() if key in header},
    )
    if sections["labelled"]:
        # Fill the cached property, or the first prediction would run the networks on every label.
        vars(model)["label_features"] = PoolFeatures.from_arrays(sections["labelled"])
    return model


def _read_config(header: dict[str, Any], path: Path, device: str) -> SurrogateConfig:
    if header["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {header['format']}, and this release reads up to {FORMAT_VERSION};"
            " upgrade catsieve"
        )
    try:
        config = SurrogateConfig.model_validate(header["config"] | {"device": device})
    except (KeyError, ValidationError) as error:
        raise InputError(f"{path} holds a model that this release does not know; upgrade catsieve") from error
    if config.is_plugin:
        raise InputError(
            f"{path.parent} used {config.model}, and a model of your own is never saved; fit it on the"
            " campaign's results yourself, or use a built-in model"
        )
    return config


def _compute_checksum(tensors: Tensors) -> int:
    """Return a CRC-32 of the CPU `tensors`. The safetensors format does not detect overwritten weights."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().tobytes(), checksum)
    return checksum
