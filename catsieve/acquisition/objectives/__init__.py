"""The objectives: one class for each value of `objective.goal`.

To add one, subclass `Objective` in a module of this package and register it in `OBJECTIVE_CLASSES`. The
config and every query import this package, so it imports neither torch, SciPy nor pandas.
"""

from typing import TYPE_CHECKING

from catsieve.acquisition.objectives.base import Objective
from catsieve.acquisition.objectives.explore import ExploreObjective
from catsieve.acquisition.objectives.extremes import HighestObjective, LowestObjective
from catsieve.acquisition.objectives.minima import MinimaObjective
from catsieve.acquisition.objectives.target import TargetObjective

if TYPE_CHECKING:
    from catsieve.acquisition.config import ObjectiveConfig

OBJECTIVE_CLASSES: dict[str, type[Objective]] = {
    "lowest": LowestObjective,
    "highest": HighestObjective,
    "target": TargetObjective,
    "minima": MinimaObjective,
    "explore": ExploreObjective,
}


def create_objective(config: ObjectiveConfig) -> Objective:
    """Return the objective that is registered for `config.goal`."""
    return OBJECTIVE_CLASSES[config.goal](config)
