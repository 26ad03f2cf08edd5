"""Active-learning screening of catalyst surfaces and adsorbate geometries."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from catsieve.core.errors import InputError

if TYPE_CHECKING:
    from catsieve.campaigns.campaign import Campaign
    from catsieve.campaigns.model_potentials import load_calculator
    from catsieve.campaigns.models import Model, evaluate, tune, write_graphs
    from catsieve.core.jobs import Allocation, Job, OutOfTime, Result
    from catsieve.external.inspection import inspect

__version__ = "0.4.0"
__all__ = [
    "Allocation",
    "Campaign",
    "InputError",
    "Job",
    "Model",
    "OutOfTime",
    "Result",
    "evaluate",
    "inspect",
    "load_calculator",
    "tune",
    "write_graphs",
]
_NAMES_BY_MODULE = {
    "campaigns.campaign": ["Campaign"],
    "external.inspection": ["inspect"],
    "campaigns.model_potentials": ["load_calculator"],
    "campaigns.models": ["Model", "evaluate", "tune", "write_graphs"],
    "core.jobs": ["Allocation", "Job", "OutOfTime", "Result"],
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `campaign --help` and each calculation's process import only what they use.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"catsieve.{module}"), name)
    raise AttributeError(f"module 'catsieve' has no attribute {name!r}")
