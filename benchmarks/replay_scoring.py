"""Replay campaigns on known energies through the real driver, and score them after every plan."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from replay_potentials import POTENTIALS, attach_potential

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.objectives import create_objective
from catsieve.campaigns.labeled_data import LabeledData
from catsieve.energetics.references import ReferenceScheme, ReplayReferenceScheme
from catsieve.loop.config import BudgetConfig
from catsieve.loop.driver import Driver
from catsieve.loop.executors.factory import InlineExecutor
from catsieve.loop.executors.interface import Executor
from catsieve.loop.planning.planner import Planner
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.replay import ReplaySimulator
from catsieve.storage.store import Store
from catsieve.surrogates.config import SurrogateConfig

MINIMUM_TOLERANCE_EV = 0.1
Z_SCORE_90 = 1.645


class DatasetSource:
    """A data set as a candidate source. Its energies are used only for scoring and by the replayed jobs.

    Its pool is relaxed on `potential` once, for all the replays of a process.
    """

    def __init__(
        self,
        directory: Path,
        row_filter: Callable[[pd.DataFrame], pd.Series] | None = None,
        potential: str = "none",
    ) -> None:
        self.labels_path = directory / "labels.csv"
        data = LabeledData.read(directory / "pool.extxyz.gz", self.labels_path)
        rows = np.flatnonzero(row_filter(data.table)) if row_filter else np.arange(len(data.energies))
        self.pool = attach_potential(data.pool, potential, directory.parent).take(rows)
        self.energies = data.energies[rows]
        self.group_indices = pd.factorize(self.pool.table["group"])[0]
        self.group_minima = pd.Series(self.energies).groupby(self.group_indices).min().to_numpy()

    def jobs(self, results):
        return []

    def candidates(self, results):
        return self.pool

    def preview(self):
        return self.pool


class ReplayOutcome(NamedTuple):
    curve: pd.Series  # recall, indexed by calculation count
    coverage: float  # the fraction of picks inside the 90% interval predicted at selection
    stop_reason: str
    potential_weight: float | None = None  # at the end


class ScoringPlanner:
    """Wraps `planner` and records each plan's recall and coverage. The planner sees no true energy."""

    def __init__(self, planner: Planner, dataset: DatasetSource, objective: ObjectiveConfig) -> None:
        self.planner = planner
        self.dataset = dataset
        self.objective = objective
        self.campaign_state = None  # set once the driver exists
        self.recall_by_count = {}
        self.is_inside_interval = []
        self.potential_weight = None

    def plan(self, pool, snapshot, count):
        relaxed = self.dataset.pool
        if relaxed.prerelaxations:
            pool = replace(
                pool,
                prerelaxations=relaxed.prerelaxations,
                potential_fingerprint=relaxed.potential_fingerprint,
            )
        plan = self.planner.plan(pool, snapshot, count)
        if predictions := plan.predictions:
            self.potential_weight = plan.potential_weight
            is_done = snapshot.has_state("done")
            recall = compute_recall(self.dataset, self.objective, is_done, predictions.group_predicted)
            self.recall_by_count[self.campaign_state.finished_calculation_count] = recall
            errors = abs(self.dataset.energies - predictions.predicted)[plan.rows]
            self.is_inside_interval.extend(errors <= Z_SCORE_90 * predictions.sigma[plan.rows])
        return plan


def compute_recall(
    dataset: DatasetSource, config: ObjectiveConfig, is_done: np.ndarray, predicted_minima: np.ndarray | None
) -> float:
    """Return the fraction of the objective's true solution that is found.

    Args:
        dataset: The true energies.
        config: The objective.
        is_done: A mask of the calculated candidates, (candidates,).
        predicted_minima: Each group's predicted minimum in eV, (groups,). Only a ranking of groups needs it.
    """
    objective = create_objective(config)
    if objective.requires_all_minima:
        calculated_energies = pd.Series(np.where(is_done, dataset.energies, np.inf))
        calculated_minima = calculated_energies.groupby(dataset.group_indices).min()
        return float(np.mean(calculated_minima - dataset.group_minima <= MINIMUM_TOLERANCE_EV))
    if objective.rank_condition:
        return is_done[objective.is_rankable(dataset.energies)].mean()

    def find_top_indices(energies: np.ndarray) -> np.ndarray:
        return np.argsort(objective.compute_loss(energies))[: config.top]

    if config.rank == "candidate":
        return is_done[find_top_indices(dataset.energies)].mean()
    return np.isin(find_top_indices(predicted_minima), find_top_indices(dataset.group_minima)).mean()


def run_replay(
    dataset: DatasetSource,
    objective: ObjectiveConfig,
    acquisition: AcquisitionConfig,
    seed: int,
    max_calculations: int | None,
    target_recall: float = np.inf,
    executor: Executor | None = None,
    references: ReferenceScheme | None = None,
) -> ReplayOutcome:
    """Run a campaign until `max_calculations`, `target_recall` or its own stopping rule ends it."""
    with tempfile.TemporaryDirectory() as directory, closing(Store.create(Path(directory))) as store:
        simulator = ReplaySimulator(SimulatorConfig(code="replay", labels=dataset.labels_path))
        executor = executor or InlineExecutor(simulator, store.directory, acquisition.batch)
        planner = Planner(objective, acquisition, SurrogateConfig(), seed, store.directory, background=False)
        scorer = ScoringPlanner(planner, dataset, objective)
        budget = BudgetConfig(calculations=max_calculations)
        driver = Driver(store, dataset, executor, scorer, budget, references or ReplayReferenceScheme())
        scorer.campaign_state = driver.scheduler.state
        store.begin_session({}, {})
        stop_reason = driver.run(lambda: max(scorer.recall_by_count.values(), default=0) >= target_recall)
    coverage = float(np.mean(scorer.is_inside_interval))
    return ReplayOutcome(pd.Series(scorer.recall_by_count), coverage, stop_reason, scorer.potential_weight)


def count_calculations_to_reach(curve: pd.Series, recall: float) -> float:
    """Return the calculation count at which `curve` first reaches `recall`; infinite if it never does."""
    return min(curve.index[curve >= recall - 1e-9], default=np.inf)


def create_parser(description: str, task_names: list[str]) -> argparse.ArgumentParser:
    """Return a parser of the options that the replay scripts share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("tasks", nargs="*", default=task_names, help=f"default: {', '.join(task_names)}")
    parser.add_argument("--potential", choices=POTENTIALS, default="default")
    parser.add_argument("--seeds", type=int, nargs="+", help="the seeds to run; by default, the task's own")
    parser.add_argument("--results", type=Path, help="a directory that keeps each run, which is not repeated")
    parser.add_argument("--summarize", action="store_true", help="only report the runs in --results")
    return parser


def collect_runs(
    name: str, run_seed: Callable[[int], ReplayOutcome], seed_count: int, options: argparse.Namespace
) -> tuple[list[ReplayOutcome], list[float]]:
    """Return the outcome and the CPU seconds of each seed, from `options.results` or else from `run_seed`."""
    outcomes = []
    cpu_seconds = []
    for seed in options.seeds or range(seed_count):
        path = options.results and options.results / f"{name} {seed}.json".replace(" ", "_")
        if path and path.exists():
            record = json.loads(path.read_text())
        elif options.summarize:
            continue
        else:
            start_time = time.process_time()
            outcome = run_seed(seed)
            record = outcome._asdict() | {
                "curve": [outcome.curve.index.tolist(), outcome.curve.tolist()],
                "cpu_seconds": time.process_time() - start_time,
            }
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(record))
        counts, recalls = record.pop("curve")
        cpu_seconds.append(record.pop("cpu_seconds"))
        outcomes.append(ReplayOutcome(pd.Series(recalls, counts), **record))
    return outcomes, cpu_seconds


def format_runs(outcomes: list[ReplayOutcome], cpu_seconds: list[float], recalls: tuple[float, ...]) -> str:
    """Return the calculations to each of `recalls` as median and worst, and each run's final figures."""
    parts = []
    for recall in recalls:
        counts = [count_calculations_to_reach(outcome.curve, recall) for outcome in outcomes]
        parts.append(f"{recall:.0%} at {np.median(counts):g} (worst {max(counts):g}; {counts})")
    parts.append(
        "final recall " + " ".join(f"{curve.iloc[-1]:.3f}@{curve.index[-1]}" for curve, *_ in outcomes)
    )
    parts.append("coverage " + " ".join(f"{outcome.coverage:.3f}" for outcome in outcomes))
    weights = [outcome.potential_weight for outcome in outcomes if outcome.potential_weight is not None]
    if weights:
        parts.append(f"potential's weight {np.median(weights):.2f}")
    parts.append(f"{np.mean(cpu_seconds):.0f} s of CPU per run")
    return "; ".join(parts)
