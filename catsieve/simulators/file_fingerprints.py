"""Digests of the user's own code and model files, which determine an energy just as a keyword does.

`SimulatorConfig.file_fingerprints` has these entries:

    "module NAME"             the digest of a module's code
    "file NAME of MODULE"     the digest of a data file that the module names in a string literal
    "simulator.SECTION.KEY"   the digest of the files that a keyword names, a space, and its value as JSON

They are not part of the settings, so that they do not change the names of job directories.
"""

import ast
import hashlib
import json
import os
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from catsieve.core.errors import InputError
from catsieve.core.files import get_cache_directory
from catsieve.core.plugins import add_module_directory
from catsieve.simulators.config import BUILT_IN_CODES, SimulatorConfig
from catsieve.simulators.settings import KIND_BY_SECTION, Settings, flatten_settings

# A file that the calculator writes changes with every job. Its keyword or name usually identifies it;
# `track_output_files` detects the others.
OUTPUT_NAME_PATTERN = re.compile(
    r"(^|[^a-z])(log|out|output|err|cache|traj|trajectory|restart|scratch|lock|label|command)(s|file)?"
    r"([^a-z]|$)|^txt$",
    re.IGNORECASE,
)
# Any other directory that a keyword names may be a working directory.
MODEL_KEYWORD_PATTERN = re.compile("model|checkpoint|potential|weights|slako|skf", re.IGNORECASE)
INSTALLED_DIRECTORIES = {"site-packages", "dist-packages"}


def pin_file_fingerprints(config: SimulatorConfig, stored: Mapping[str, str]) -> SimulatorConfig:
    """Return `config` with the fingerprints that its jobs must find.

    Args:
        config: The [simulator] section. Only "ase" and plug-ins run the user's code.
        stored: The fingerprints of the campaign's calculations; empty if it has recorded none.

    Raises:
        InputError: A module or a file differs from its `stored` fingerprint.
    """
    current = _compute_fingerprints(config)
    # A file that appeared after the first run is a calculator's output, so it is left out.
    pinned = {key: stored[key] for key in current if key in stored}
    for key, fingerprint in pinned.items():
        has_changed = fingerprint.split()[0] != current[key].split()[0]
        if has_changed and not _get_output_marker(key, fingerprint).exists():
            raise InputError(_describe_change(config, key))
    return config.model_copy(update={"file_fingerprints": pinned or current})


def find_changed_file(config: SimulatorConfig) -> str | None:
    """Return the reason why a job must not run, if a file differs from `config.file_fingerprints`."""
    try:
        if config.file_fingerprints:
            pin_file_fingerprints(config, config.file_fingerprints)
    except InputError as error:
        return str(error)
    return None


def track_output_files(config: SimulatorConfig) -> None:
    """Exempt from later checks each pinned data file that this process opens for writing or replaces.

    Call it in a job's own process, before the user's module is imported: an audit hook cannot be removed.
    A write by a subprocess or by compiled code is not detected.
    """
    if not config.file_fingerprints:
        return
    markers = defaultdict(list)
    for key, source in _find_sources(config):
        if isinstance(source, list) and len(source) == 1 and key in config.file_fingerprints:
            markers[os.path.realpath(source[0])].append(
                _get_output_marker(key, config.file_fingerprints[key])
            )

    def mark_output_file(event: str, arguments: tuple[Any, ...]) -> None:
        # O_RDWR alone does not count, since libraries also open their inputs with it.
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_APPEND | os.O_TRUNC):
            path = arguments[0]
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        if isinstance(path, int):  # a file descriptor
            return
        with suppress(OSError):  # With a read-only cache, the file stays pinned.
            for marker in markers.pop(os.path.realpath(os.fsdecode(path)), []):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    if markers:
        sys.addaudithook(mark_output_file)


def restore_file_paths(settings: Settings, config: SimulatorConfig) -> Settings:
    """Return `settings` with each pinned file under its first path, so that moving it changes no setting."""
    pinned = {key: value for key, value in config.file_fingerprints.items() if key in settings}
    return settings | {key: json.loads(value.partition(" ")[2]) for key, value in pinned.items()}


def _describe_change(config: SimulatorConfig, key: str) -> str:
    if key.startswith("simulator."):
        subject = f"{key}: the content of {_flatten_keywords(config)[key]}"
    else:
        subject = f"simulator.{'calculator' if config.calculator else 'code'}: the {key}"
    return (
        f"{subject} has changed since this campaign's first calculations, and their energies cannot be "
        "mixed: restore it, or start a new campaign in another directory"
    )


def _get_output_marker(key: str, fingerprint: str) -> Path:
    """Return the file whose existence records that a calculator writes the file pinned under `key`."""
    name = hashlib.sha256(f"{key} {fingerprint}".encode()).hexdigest()
    return get_cache_directory() / "calculator-outputs" / name


def _compute_fingerprints(config: SimulatorConfig) -> dict[str, str]:
    keywords = _flatten_keywords(config)
    fingerprints = {}
    for key, source in _find_sources(config):
        if isinstance(source, ast.Module):
            fingerprints[key] = hashlib.sha256(ast.unparse(source).encode()).hexdigest()[:16]
        elif key in keywords:
            fingerprints[key] = f"{_hash_files(source)} {json.dumps(keywords[key])}"
        else:
            fingerprints[key] = _hash_files(source)
    return fingerprints


def _find_sources(config: SimulatorConfig) -> Iterator[tuple[str, ast.Module | list[Path]]]:
    """Yield each fingerprint's key, with the module's code or the data files that it covers."""
    import_path = config.calculator or config.code
    if import_path in BUILT_IN_CODES:
        return
    for name, path, tree in _read_local_modules(import_path, config.modules):
        yield f"module {name}", tree
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and (files := _find_input_files(node.value, path.parent)):
                yield f"file {files[0].name} of {name}", files
    for key, value in _flatten_keywords(config).items():
        keyword = key.rpartition(".")[2]
        is_model = bool(MODEL_KEYWORD_PATTERN.search(keyword))
        files = _find_input_files(value, config.modules, is_model)
        if files and not OUTPUT_NAME_PATTERN.search(keyword):
            yield key, files


def _flatten_keywords(config: SimulatorConfig) -> Settings:
    return flatten_settings(
        {section: config.parameters | getattr(config, section) for section in KIND_BY_SECTION}
    )


def _find_input_files(value: Any, base_directory: Path, is_model: bool = False) -> list[Path]:
    """Return the non-empty files that a string, or a list of strings, names. A model may be a directory."""
    if isinstance(value, list):
        return [path for item in value for path in _find_input_files(item, base_directory, is_model)]
    if not (isinstance(value, str) and value):
        return []
    root = Path.home() / value[2:] if value.startswith("~/") else base_directory / value
    if is_model and root.is_file() and root.stat().st_size:  # whatever its name, such as restart.pt
        return [root]
    paths = sorted(root.rglob("[!.]*")) if is_model and root.is_dir() else [root]
    return [path for path in paths if path.is_file() and _is_calculator_input(path)]


def _is_calculator_input(path: Path) -> bool:
    if not path.stat().st_size or OUTPUT_NAME_PATTERN.search(path.name):
        return False
    # A campaign's config is checked key by key, and its budget may change.
    return not (path.suffix == ".toml" and b"candidates" in path.read_bytes())


def _hash_files(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with suppress(PermissionError), path.open("rb") as file:  # The calculator cannot read it either.
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _read_local_modules(import_path: str, directory: Path) -> Iterator[tuple[str, Path, ast.Module]]:
    """Yield the name, path and code of each module that `import_path` needs and that is not installed.

    Nothing is imported: a notebook's loaded modules may be older than the files that a job will read.
    """
    add_module_directory(directory, import_path)
    invalidate_caches()
    pending = [import_path.partition(":")[0]]
    visited = set()
    while pending:
        for name, spec in _find_local_specs(pending.pop()):
            if name in visited or not (spec.origin or "").endswith(".py"):
                continue
            visited.add(name)
            path = Path(str(spec.origin))
            tree = _parse_code(path)
            yield name, path, tree
            package = name if spec.submodule_search_locations else name.rpartition(".")[0]
            pending += _list_imports(tree, package)


def _find_local_specs(dotted_name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """Yield the specs of a module and its parent packages. The name may end in an attribute."""
    name, *parts = dotted_name.split(".")
    if name in ("", "catsieve", "__main__"):
        return
    spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    while spec and not _is_installed(spec):
        yield name, spec
        if not (parts and spec.submodule_search_locations):
            return
        locations = list(spec.submodule_search_locations)
        part = parts.pop(0)
        name = f"{name}.{part}"
        spec = PathFinder.find_spec(part, locations)
        if spec and spec.origin is None:  # a namespace package, whose own path would follow sys.path
            spec.submodule_search_locations = [str(Path(location, part)) for location in locations]


def _is_installed(spec: ModuleSpec) -> bool:
    path = Path(spec.origin or "")
    return path.is_relative_to(sysconfig.get_path("stdlib")) or bool(INSTALLED_DIRECTORIES & set(path.parts))


def _list_imports(tree: ast.Module, package: str) -> list[str]:
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):  # a relative import outside a package
                    parent = resolve_name("." * level + (module or ""), package)
                    names += [f"{parent}.{alias.name}" for alias in aliases]
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(module)), *_],
            ):
                names.append(module)
    return names


def _parse_code(path: Path) -> ast.Module:
    """Return the syntax tree without docstrings and the `__main__` block, which also omits comments."""
    source = path.read_bytes()
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # Importing the module reports the error.
        return ast.Module([ast.Expr(ast.Constant(source))], [])
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [statement for statement in node.body if _is_effective_statement(statement)]
    return tree


def _is_effective_statement(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Constant()) | ast.Pass():
            return False
        case ast.If(test=test, orelse=[]):
            return ast.unparse(test) != "__name__ == '__main__'"
    return True
