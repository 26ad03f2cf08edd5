"""The JSON encoding of `Atoms` in the store: one flat object of plain lists.

SQL reads single arrays of it with `json_extract`, and decoding it does not import `ase.io`. Files in job
directories use ASE's own encoding instead (see `core.records`), which a job script reads without catsieve.
"""

import json
from typing import Any

import numpy as np
from ase import Atoms


def encode_atoms(atoms: Atoms) -> str:
    """Return the cell, periodicity, constraints and per-atom arrays of `atoms` as JSON."""
    fields = {
        "cell": atoms.cell.array.tolist(),
        "pbc": atoms.pbc.tolist(),
        "constraints": serialize_constraints(atoms),
    }
    fields |= {name: array.tolist() for name, array in atoms.arrays.items()}
    return json.dumps(fields, separators=(",", ":"))


def decode_atoms(text: str) -> Atoms:
    """Return the structure that `encode_atoms` wrote as `text`."""
    fields = json.loads(text)
    constraints = fields.pop("constraints", [])
    arrays = {name: np.array(value) for name, value in fields.items()}
    return Atoms.fromdict(arrays | {"constraints": constraints})


def serialize_constraints(atoms: Atoms) -> list[dict[str, Any]]:
    """Return the constraints of `atoms` as JSON values, which compare with `==`."""
    constraints = [constraint.todict() for constraint in atoms.constraints]
    return json.loads(json.dumps(constraints, default=lambda array: array.tolist()))
