"""Loading the config file, and translating its validation errors into messages that state the fix."""

import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import Field, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.candidates.config import CandidatesConfig
from catsieve.core.config import ConfigPath, Section
from catsieve.core.errors import InputError
from catsieve.loop.config import BudgetConfig, ClusterConfig
from catsieve.potentials.config import PotentialConfig
from catsieve.simulators.config import SimulatorConfig
from catsieve.surrogates.config import SurrogateConfig

# A minima-hopping campaign looks for the minimum of every intermediate, unless its file says otherwise.
MINIMA_HOPPING_DEFAULTS: dict[str, dict[str, Any]] = {
    "objective": {"goal": "minima"},
    "acquisition": {"each": True},
}


class Config(Section):
    """A campaign's config file."""

    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the searches, the fits and the picks")
    directory: ConfigPath = Field(
        description="The campaign's directory; default: a directory named after this file"
    )
    candidates: CandidatesConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    references: dict[str, str | float] = Field(
        {}, description="For each element, its reference molecule or an energy per atom"
    )
    potential: PotentialConfig = PotentialConfig()
    surrogate: SurrogateConfig = SurrogateConfig()
    acquisition: AcquisitionConfig = AcquisitionConfig()
    simulator: SimulatorConfig | None = None
    cluster: ClusterConfig = ClusterConfig()
    budget: BudgetConfig = BudgetConfig()
    _file_directory: Path = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._file_directory = (context or {}).get("config_directory", Path()).resolve()

    @property
    def file_directory(self) -> Path:
        """The directory of the config file, which a relative `potential.model` is in."""
        return self._file_directory

    def require_simulator(self) -> SimulatorConfig:
        """Return the [simulator] section. Raises InputError if the file has none."""
        if self.simulator is None:
            raise InputError(
                "simulator is missing; add a [simulator] section. Only `add` and `suggest` work without one"
            )
        return self.simulator

    @model_validator(mode="before")
    @classmethod
    def _apply_minima_hopping_defaults(cls, data: Any) -> Any:
        with suppress(KeyError, TypeError):  # field validation reports a malformed table
            if data["candidates"]["source"] == "minima-hopping":
                defaults = MINIMA_HOPPING_DEFAULTS
                return data | {name: keys | data.get(name, {}) for name, keys in defaults.items()}
        return data


def load_config(path: Path) -> Config:
    """Read and validate the TOML file at `path`. Relative paths in it are resolved against its directory.

    Raises:
        InputError: The file cannot be read or parsed, or a key is invalid.
    """
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}; name a TOML config, or write one with `campaign init quickstart`"
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{path} is not valid TOML: {error}; write lines such as key = "text"') from error
    try:
        return Config.model_validate(
            {"directory": path.stem} | data, context={"config_directory": path.parent}
        )
    except ValidationError as error:
        raise InputError(f"{path}: {_format_error(_get_primary_error(error), data)}") from error


def parse_surrogate_config(keys: dict[str, Any]) -> SurrogateConfig:
    """Validate `keys` as a [surrogate] section, for a model outside a campaign. Raises InputError."""
    try:
        return SurrogateConfig.model_validate(keys)
    except ValidationError as error:
        details = _get_primary_error(error)
        details["loc"] = ("surrogate", *details["loc"])
        raise InputError(_format_error(details, {"surrogate": keys})) from error


def suggest_correction(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the choice closest to the misspelled `word`, or else all `choices`."""
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(word.casefold(), choices_by_casefold, n=1):
        return f"did you mean {choices_by_casefold[matches[0]]}?"
    return f"use one of {', '.join(choices_by_casefold.values())}"


def format_unknown_value(key: str, value: object, choices: Iterable[str]) -> str:
    """Return the error message for a `value` of `key` that is not among `choices`."""
    return f"{key}: {value!r} is not known; {suggest_correction(str(value), choices)}"


def iter_section_types(annotation: Any) -> Iterator[Any]:
    """Yield the Section subclasses in the type `annotation`, including those in unions."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from iter_section_types(argument)


def _get_primary_error(error: ValidationError) -> ErrorDetails:
    """Prefer an unknown key, because a misspelled key also causes a "missing" error."""
    return min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")


def _format_error(error: ErrorDetails, data: Any) -> str:
    """Return the message for one pydantic `error` in the parsed TOML `data`."""
    value = error["input"]
    context = error.get("ctx", {})
    key_path = _get_key_path(error, data)
    dotted_key = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path).lstrip(".")
    match error["type"]:
        case "extra_forbidden":
            return f"{dotted_key} is not a known key; {_suggest_key_fix(key_path, error['loc'])}"
        case "missing":
            addition = f"a [{dotted_key}] section" if len(key_path) == 1 else "it"
            return f"{dotted_key} is missing; add {addition}"
        case "union_tag_invalid":
            (tag_key,) = _extract_quoted_strings(context["discriminator"])
            choices = _extract_quoted_strings(context["expected_tags"])
            return format_unknown_value(f"{dotted_key}.{tag_key}", context["tag"], choices)
        case "literal_error":
            return format_unknown_value(dotted_key, value, _extract_quoted_strings(context["expected"]))
        case "value_error":
            return f"{dotted_key}: {context['error']}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{dotted_key} must be a table, not {value!r}; write its keys under [{dotted_key}]"
        case _:
            return f"{dotted_key}: {error['msg'].replace('Input should', 'must')}, not {value!r}"


def _extract_quoted_strings(text: str) -> list[str]:
    return text.split("'")[1::2]


def _get_key_path(error: ErrorDetails, data: Any) -> list[str | int]:
    """Return the keys and list indices of `error` in `data`, without pydantic's names of union members."""
    key_path = []
    for key in error["loc"]:
        is_index = isinstance(data, list) and key in range(len(data))
        if is_index or (isinstance(data, dict) and key in data):
            key_path.append(key)
            data = data[key]
    if error["type"] == "missing":
        key_path.append(error["loc"][-1])
    return key_path


def _suggest_key_fix(key_path: list[str | int], location: tuple[str | int, ...]) -> str:
    """Return the section that an unknown key belongs in, or else its likely spelling."""
    key = str(key_path[-1])
    sections = [Config]
    for parent in key_path[:-1]:
        fields = [section.model_fields[str(parent)] for section in sections if parent in section.model_fields]
        sections = [section for field in fields for section in iter_section_types(field.annotation)]

    # In a tagged union such as [candidates], pydantic puts the tag before the key.
    tag = location[-2:][0]
    tagged_sections = [
        section
        for section in sections
        if any(field.default == tag for field in section.model_fields.values())
    ]
    known_keys = [name for section in tagged_sections or sections for name in section.model_fields]
    if get_close_matches(key, known_keys, cutoff=0.8):
        return suggest_correction(key, known_keys)
    if key in Config.model_fields:
        return "it belongs at the top level, above the first section"
    for section_name, field in Config.model_fields.items():
        if any(key in section.model_fields for section in iter_section_types(field.annotation)):
            if section_name == key_path[0]:
                return f"it does not apply to {location[-2]!r}; remove it"
            return f"move it to [{section_name}]"
    return suggest_correction(key, known_keys)
