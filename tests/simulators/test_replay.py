import pytest

from catsieve.core.errors import InputError
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator


@pytest.fixture
def check_labels(tmp_path, build_adsorbed_slab, make_pool):
    def check(rows):
        path = tmp_path / "labels.csv"
        path.write_text("name,adsorption_energy\n" + rows)
        return make_simulator(SimulatorConfig(code="replay", labels=path)).check(
            make_pool(build_adsorbed_slab())
        )

    return check


def test_equal_duplicate_labels_count_once(check_labels):
    assert check_labels("site,-1\nsite,-1.0\n")["labels"] == 1


def test_conflicting_labels_are_rejected(check_labels):
    with pytest.raises(InputError, match="'site' both"):
        check_labels("site,-1\nsite,-2\n")


def test_candidate_without_label_is_rejected(check_labels):
    with pytest.raises(InputError, match="no energy for 1 of the 1 candidates, such as site"):
        check_labels("other,-1\n")
