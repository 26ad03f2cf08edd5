"""tblite's extended tight binding, with defaults for metal slabs."""

from typing import Any

from tblite.ase import TBLite

DEFAULT_PARAMETERS: dict[str, Any] = {
    # In K. With only the Gamma point, a metal's SCF suffers from charge sloshing at lower temperatures.
    "electronic_temperature": 3000.0,
    "mixer_damping": 0.1,
    "multiplicity": 1,  # otherwise tblite reads a magnetic slab's moments as unpaired electrons
    "verbosity": 0,
}


class XtbCalculator(TBLite):
    """Starts each SCF from the previous call's wavefunction, until `reset` is called.

    Raises:
        TypeError: If `parameters` has an unknown keyword, which tblite itself would ignore.
    """

    def __init__(self, **parameters: Any) -> None:
        unknown_keywords = sorted(parameters.keys() - TBLite.default_parameters.keys())
        if unknown_keywords:
            raise TypeError(f"unknown keyword {', '.join(unknown_keywords)}")
        super().__init__(**DEFAULT_PARAMETERS | parameters)

    def reset(self) -> None:
        super().reset()
        self._res = None  # a failed SCF leaves its diverged charges here
