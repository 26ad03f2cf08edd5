"""The examples that `campaign init` writes. Each subdirectory is one example."""

from importlib.resources import files
from pathlib import Path

from catsieve.campaigns.config import suggest_correction
from catsieve.core.errors import InputError

CONFIG_FILE = "config.toml"


def write_example(name: str, output_directory: Path) -> Path:
    """Copy the example `name` into `output_directory`, and return the path of its config file.

    Raises:
        InputError: The example is unknown, a file exists with other contents, or a write fails.
    """
    entries = files(__package__).iterdir()
    examples = {entry.name: entry for entry in entries if entry.joinpath(CONFIG_FILE).is_file()}
    if name not in examples:
        raise InputError(f"there is no example {name!r}; {suggest_correction(name, sorted(examples))}")
    contents_by_path = {output_directory / file.name: file.read_bytes() for file in examples[name].iterdir()}
    try:
        for path, contents in contents_by_path.items():
            if path.exists() and path.read_bytes() != contents:
                raise InputError(f"{path} exists and differs from the example; name another directory")
        output_directory.mkdir(parents=True, exist_ok=True)
        for path, contents in contents_by_path.items():
            path.write_bytes(contents)
    except OSError as error:
        raise InputError(
            f"cannot write to {output_directory} ({error.strerror}); name another directory"
        ) from error
    return output_directory / CONFIG_FILE
