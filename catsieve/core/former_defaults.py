"""The config values that reproduce the behavior of earlier releases, which stored campaigns keep.

A campaign records its config and which keys its file set, so a changed default needs no entry here. A new
key needs one if its default changes a pool or an energy: the value that behaves as before the key existed.
"""

from collections.abc import Mapping
from typing import Any

FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "candidates": {
        "relax_bulk": False,  # 0.3.0 has this key, but did not record whether the file set it
        "polar": "include",
        "keep_intact": False,
        "site_tolerance": 0.0,
        "slab_scheme": 1,
        "calculated_moments": False,
        "surface_tolerance": 0.0,
    },
    "simulator": {"spin_rule": "magnetic-elements"},
    "potential": {"model": "none"},
}


def fill_former_defaults(section: Mapping[str, Any], name: str = "simulator") -> dict[str, Any]:
    """Return the recorded config section `name`, with the former value of each key that it lacks."""
    return FORMER_DEFAULTS[name] | dict(section)
