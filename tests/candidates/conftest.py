from itertools import count

import pytest
from ase import Atoms
from ase.spacegroup import crystal
from pydantic import TypeAdapter

from catsieve.candidates.config import CandidatesConfig
from catsieve.candidates.source_factory import make_source


@pytest.fixture
def build_source(tmp_path):
    """Return a function that builds a source from config keys. `bulk` and `slabs` can be Atoms."""
    directory_numbers = count()

    def build(**keys):
        for key in ("bulk", "slabs"):
            if isinstance(keys.get(key), Atoms):
                path = tmp_path / str(next(directory_numbers)) / "own.traj"
                path.parent.mkdir()
                keys[key].write(path)
                keys[key] = path
        return make_source(TypeAdapter(CandidatesConfig).validate_python({"adsorbates": ["O"]} | keys))

    return build


@pytest.fixture
def build_pool(build_source):
    """Return a function that builds the pool for config keys, without relaxing the bulk."""
    return lambda **keys: build_source(**keys).preview()


@pytest.fixture
def rutile():
    basis = [(0, 0, 0), (0.305, 0.305, 0)]
    return crystal(["Ti", "O"], basis, spacegroup=136, cellpar=[4.594, 4.594, 2.959, 90, 90, 90])


@pytest.fixture
def mo2c():
    basis = [(0.2465, 0.1226, 0.0795), (0, 0.3770, 0.25)]
    return crystal(["Mo", "C"], basis, spacegroup=60, cellpar=[4.7541, 6.0765, 5.2415, 90, 90, 90])
