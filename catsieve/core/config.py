"""The base class and the path type of the config sections."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo


class Section(BaseModel):
    """An immutable config section that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    config_directory = (info.context or {}).get("config_directory", Path.cwd())
    try:
        return (config_directory / path.expanduser()).resolve()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is not a user's home directory; for yours, write ~/") from None


# A path relative to the config file's directory, which is "config_directory" in the validation context.
ConfigPath = Annotated[Path, AfterValidator(_resolve_config_path)]
