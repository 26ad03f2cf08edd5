"""Parsers for DFT output: convergence, energy, geometry and physical settings of each run."""

from catsieve.simulators.outputs.parsed_output import FailureCause, ParsedOutput, PhysicalSettings
from catsieve.simulators.outputs.reading import find_runs, read_run

__all__ = ["FailureCause", "ParsedOutput", "PhysicalSettings", "find_runs", "read_run"]
