import hashlib
import json

import pytest

from catsieve.core.errors import InputError
from catsieve.core.former_defaults import fill_former_defaults
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft_codes import DFT_CODES
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.settings import check_settings_compatible, get_invariant_settings

EMT_OPTIONS = {"code": "ase", "calculator": "ase.calculators.emt.EMT"}
GPAW_PARAMETERS = {
    "spinpol": False,
    "kpts": [3, 3, 1],
    "setups": {"Ni": ":d,6"},
    "convergence": {"density": 1e-3},
}


def get_settings(**options):
    return make_simulator(SimulatorConfig(**options)).settings()


def hash_settings(settings):
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"code": "gpaw"}, ["20b0a921fb27f78e", "463e86c68bd38bab"]),
        (
            {
                "code": "gpaw",
                "parameters": GPAW_PARAMETERS,
                "dipole": False,
                "gas_parameters": {"hund": True},
            },
            ["2063af7cb1c6d268", "f220babca9d6f8fe"],
        ),
        (
            EMT_OPTIONS | {"parameters": {"EDIFF": 1e-5, "conv_thr": 1e-6, "txt": "a"}},
            ["20c4ea3096938dd8", "f7973192c94a33c6"],
        ),
        ({"code": "replay", "labels": "a.csv"}, ["4910919e824d03ee"] * 2),
    ],
)
def test_released_configs_keep_their_settings_digests(options, expected):
    settings = get_settings(**fill_former_defaults(options))
    assert [hash_settings(settings), hash_settings(get_invariant_settings(settings))] == expected


@pytest.mark.parametrize("code", DFT_CODES)
def test_invariant_settings_omit_tolerances_elements_and_command(code):
    changed = get_settings(
        code=code, fmax=0.01, scf_tolerance=1e-6, elements={"Fe": {"u": 4}}, command="srun x"
    )
    assert get_invariant_settings(changed) == get_invariant_settings(get_settings(code=code))


@pytest.mark.parametrize("code", DFT_CODES)
def test_looser_tolerance_is_incompatible(code):
    with pytest.raises(InputError, match=r"simulator\.fmax is 0\.1"):
        check_settings_compatible(get_settings(code=code), get_settings(code=code, fmax=0.1))


def test_new_moment_is_incompatible_if_campaign_elements_are_unknown():
    changed = get_settings(**EMT_OPTIONS, elements={"Ni": {"moment": 0}})
    with pytest.raises(InputError, match=r"simulator\.elements\.Ni\.moment"):
        check_settings_compatible(get_settings(**EMT_OPTIONS), changed)
