"""Loading the user's classes and functions, which a config names by import path."""

import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from catsieve.core.errors import InputError

_MODULE_DIRECTORIES: list[str] = []  # the entries that add_module_directory has put on sys.path


def load_plugin(import_path: str, module_directory: Path, key: str, example: str) -> Callable[..., Any]:
    """Import and return a user's class or function.

    Args:
        import_path: Its name, as "package.module:name" or "package.module.name".
        module_directory: A directory that may hold the module, usually the config file's.
        key: The config key that gives `import_path`, for error messages.
        example: A valid value of that key, for error messages.

    Raises:
        InputError: The import fails, or the object is not callable.
    """
    add_module_directory(module_directory, import_path)
    is_local = any(module_directory.glob(f"{_get_top_level_module(import_path)}*"))
    previous_setting = sys.dont_write_bytecode
    # `check` must write nothing. Cached bytecode also hides an edit that keeps a file's size and mtime.
    sys.dont_write_bytecode = previous_setting or is_local
    try:
        plugin = pkgutil.resolve_name(import_path)
    except Exception as error:  # the user's module can raise anything
        raise InputError(
            f"{key}: cannot import {import_path!r} ({error}): install its package or put its "
            f'module beside the config file, and name it like "{example}"'
        ) from error
    finally:
        sys.dont_write_bytecode = previous_setting
    if not callable(plugin):
        raise InputError(f'{key}: {import_path!r} is not a class or function: name one, like "{example}"')
    return plugin


def add_module_directory(module_directory: Path, import_path: str) -> None:
    """Put `module_directory` on sys.path, so that the module of `import_path` can be imported from it.

    The directory goes after the installed packages, which a local file must not shadow, and before the
    directories of other configs.
    """
    new_entry = str(module_directory)
    other_entries = [entry for entry in _MODULE_DIRECTORIES if entry != new_entry]
    if new_entry in _MODULE_DIRECTORIES or new_entry not in sys.path:
        _MODULE_DIRECTORIES[:] = [new_entry, *other_entries]
        sys.path[:] = [entry for entry in sys.path if entry not in _MODULE_DIRECTORIES] + _MODULE_DIRECTORIES

    # Another campaign in the same process, such as a notebook, may have loaded a module of this name.
    module_name = _get_top_level_module(import_path)
    loaded_path = getattr(sys.modules.get(module_name), "__file__", None)
    is_from_other_config = loaded_path and str(Path(loaded_path).parent) in other_entries
    if is_from_other_config and (module_directory / f"{module_name}.py").is_file():
        del sys.modules[module_name]


def _get_top_level_module(import_path: str) -> str:
    return re.split("[:.]", import_path)[0]
