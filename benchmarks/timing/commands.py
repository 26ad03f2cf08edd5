"""Time the remaining commands and their Python calls, on a small and a large input."""

import contextlib
import importlib
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import catsieve
from catsieve import Campaign
from timing.browser import time_interactions
from timing.measurement import EngineRow, format_duration, measure_command, time_call
from timing.synthetic_inputs import CARBIDE_SPACE, RHODIUM_SPACE, CandidateSpace, write_runs

# A Python session imports these once, so a call's time excludes them. A command's time includes them.
PRELOADED_MODULES = ["campaigns.report.page", "campaigns.ask_tell", "loop.planning.planner"]
# Some sites are closer together than the runs' random displacements, so `add` cannot match every run.
MIN_MATCHED_FRACTION = 0.98


class Case(NamedTuple):
    space: CandidateSpace
    run_count: int  # for `add`
    outputs_name: str | None  # for `inspect`, in the data directory; None for the synthetic runs
    dataset_name: str  # for `train` and `predict`
    label_count: int
    epochs: float | None  # for `train` and `suggest`; None for their default


class CommandRow(NamedTuple):
    command: str
    small: str
    small_in_python: str
    large: str
    large_in_python: str


CASES = {
    "small": Case(RHODIUM_SPACE, 100, "user-files", "alloy-hydroxyl", 50, None),
    "large": Case(CARBIDE_SPACE, 3000, None, "metal-organics", 3108, 1),
}


def prepare_steps(
    case: Case, data_directory: Path, directory: Path
) -> dict[str, tuple[str, Callable[[], object]]]:
    """Write the inputs, and return each command's arguments and Python call.

    The steps run in this order, in a working directory that has a config.toml.
    """
    runs_path = directory / "runs.db"
    labels_path = directory / "labels.csv"
    pool_path = data_directory / case.dataset_name / "pool.extxyz.gz"
    outputs_path = data_directory / case.outputs_name if case.outputs_name else runs_path
    epochs_option = f"--epochs {case.epochs}" if case.epochs else ""
    names = write_runs(Campaign(directory / "call" / "config.toml"), case.run_count, runs_path)
    labels = pd.read_csv(data_directory / case.dataset_name / "labels.csv")
    labels.sample(case.label_count, random_state=0).to_csv(labels_path, index=False)

    def join_arguments(*arguments: object) -> str:
        return shlex.join(map(str, arguments))

    def open_campaign() -> Campaign:
        return Campaign("config.toml")

    def add_runs() -> None:
        matched_fraction = (open_campaign().add(runs_path)["name"] == names).mean()
        if matched_fraction < MIN_MATCHED_FRACTION:
            raise RuntimeError(
                f"add matched {matched_fraction:.1%} of the runs, expected {MIN_MATCHED_FRACTION:.0%}"
            )

    return {
        "check": ("config.toml", lambda: open_campaign().check()),
        "inspect": (join_arguments(outputs_path), lambda: catsieve.inspect(outputs_path)),
        "add": (join_arguments("config.toml", runs_path), add_runs),
        "suggest": ("config.toml --count 20", lambda: open_campaign().suggest(20)),
        "pin": ("config.toml --where dopant=Ni", lambda: open_campaign().pin(where={"dopant": "Ni"})),
        "explain": (join_arguments("config.toml", names[-1]), lambda: open_campaign().explain(names[-1])),
        "export (every candidate, CSV)": (
            "config.toml --by candidate --out all.csv",
            lambda: open_campaign().export("all.csv", "candidate"),
        ),
        "export (every group, extxyz)": (
            "config.toml --out all.extxyz",
            lambda: open_campaign().export("all.extxyz"),
        ),
        "report": ("config.toml --out report.html", lambda: open_campaign().report("report.html")),
        "train": (
            f"{join_arguments(pool_path, '--labels', labels_path)} --out model {epochs_option}",
            lambda: catsieve.Model.train(pool_path, labels_path, "model", epochs=case.epochs),
        ),
        "predict": (
            join_arguments("model", pool_path),
            lambda: catsieve.Model.load("model").predict(pool_path),
        ),
    }


def time_steps(case: Case, data_directory: Path, directory: Path) -> dict[str, tuple[str, str]]:
    """Return each step's duration as a command and as a call. The two run on separate campaigns."""
    directory.mkdir()
    surrogate_section = f"[surrogate]\nepochs = {case.epochs}" if case.epochs else ""
    for interface in ("command", "call"):
        case.space.write_campaign(data_directory, directory / interface, surrogate_section)
    durations = {}
    for name, (arguments, function) in prepare_steps(case, data_directory, directory).items():
        with contextlib.chdir(directory / "command"):
            command_seconds = measure_command(f"{name.split()[0]} {arguments}").seconds
        with contextlib.chdir(directory / "call"):
            call_seconds = time_call(function)
        durations[name] = (format_duration(command_seconds), format_duration(call_seconds))
    return durations


def measure_commands(data_directory: Path) -> Iterator[CommandRow | EngineRow]:
    for module in PRELOADED_MODULES:
        importlib.import_module(f"catsieve.{module}")
    durations = {size: time_steps(case, data_directory, Path(size).resolve()) for size, case in CASES.items()}
    for name in durations["small"]:
        yield CommandRow(name, *durations["small"][name], *durations["large"][name])
    report_path = Path("large/call/report.html")
    interactions = "; ".join(
        f"{name} {format_duration(seconds)}" for name, seconds in time_interactions(report_path)
    )
    yield EngineRow(
        f"The large report ({report_path.stat().st_size / 1e6:.1f} MB) in Chromium", "", interactions
    )


PARTS = {"commands": measure_commands}
