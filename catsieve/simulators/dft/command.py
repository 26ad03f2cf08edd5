"""Building and validating the bash command that starts a DFT code."""

import os
import re
import shlex
import shutil
from pathlib import Path

from catsieve.core.errors import InputError
from catsieve.core.jobs import Allocation
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft_codes import DFT_CODES

EXECUTABLE_PATTERN = re.compile("|".join(spec.executable_pattern for spec in DFT_CODES.values()))
RESERVED_TOKENS = {"<", ">", ">>", ">&", "&>", "|", "&", "-in", "-inp", "-input"}


def build_launch_command(config: SimulatorConfig, executable: str, allocation: Allocation) -> str:
    """Return `config.command`, or else the default for `executable`, with `allocation` substituted.

    The default launcher is mpirun, because an srun that does not match the code's MPI starts serial copies.
    """
    default_command = executable if allocation.ranks == 1 else f"mpirun -np {{ranks}} {executable}"
    command = (config.command or "").strip() or default_command
    return command.replace("{ranks}", str(allocation.ranks)).replace("{threads}", str(allocation.threads))


def build_export_prefix(config: SimulatorConfig) -> str:
    """Return the `export` statements for `config.environment`.

    Values are quoted. Only a variable's own name is expanded, as in PATH = "/opt/vasp/bin:$PATH".
    """
    prefix = ""
    for name, value in config.environment.items():
        quoted_value = f'"${name}"'.join(map(shlex.quote, _split_on_variable(name, value)))
        prefix += f"export {name}={quoted_value}; "
    return prefix


def check_command(config: SimulatorConfig) -> None:
    """Raise InputError if `config.command` ends with an input file, a redirection or `&`."""
    last_command = re.split(r"&&|;|\n", (config.command or "").strip())[-1]
    if RESERVED_TOKENS.intersection(_tokenize_command(last_command)):
        raise InputError(
            "simulator.command: leave out the input file, redirections and &, as catsieve adds its own"
        )


def find_executables(config: SimulatorConfig, command: str) -> dict[str, str | None]:
    """Return the absolute paths of the launcher and the code in `command`, by name; None if not found.

    The result is empty for a command with shell syntax, which may set up its own PATH.
    """
    without_options_and_quotes = re.sub(r"-[\w-]+=|'[^']*'", "", command)
    if re.search(r"[;&|$`=\n]", without_options_and_quotes):
        return {}
    first_token, *other_tokens = _tokenize_command(command)
    names = [first_token]
    if not _is_code_executable(first_token):
        names += list(filter(_is_code_executable, other_tokens))[:1]
    search_path = os.environ["PATH"].join(_split_on_variable("PATH", config.environment.get("PATH", "$PATH")))
    paths = {name: shutil.which(Path(name).expanduser(), path=search_path) for name in names}
    # A relative path would be resolved against each job's own directory.
    return {name: str(path) if path and Path(path).is_absolute() else None for name, path in paths.items()}


def _is_code_executable(token: str) -> bool:
    return bool(EXECUTABLE_PATTERN.fullmatch(Path(token).name))


def _split_on_variable(name: str, value: str) -> list[str]:
    return re.split(rf"\${name}\b|\$\{{{name}\}}", value)


def _tokenize_command(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        raise InputError(f"simulator.command: a quote is not closed in {command!r}: close it") from None
