"""The `--where` conditions, on a small table."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from catsieve import InputError
from catsieve.campaigns.fuzzy_matching import suggest_spelling
from catsieve.campaigns.queries.query import evaluate_condition, parse_conditions, replace_state_condition

ROWS = pd.DataFrame(
    {
        "name": ["=1+1", "a<b", "c", "d"],
        "state": ["done", "done", "open", "open"],
        "energy": [-2.0, -1.5, np.nan, np.nan],
        "order": pd.array([2, 1, None, None], dtype="Int64"),
        "dopant": ["Ni", "Co", "", None],
        "adsorbate": ["CO", "Co", "OH", "OH"],
        "facet": ["111", "001", "1-10", "111"],
        "polar": [True, False, False, None],
        "smiles": ["C#[O]", "[CH2]=O", "C1CCCCC1", "CCO"],
    }
)


def find_matching_rows(where):
    masks = [evaluate_condition(ROWS[condition.key], condition) for condition in parse_conditions(where)]
    return np.flatnonzero(np.all(masks, axis=0)).tolist()


@pytest.mark.parametrize(
    ("where", "expected_rows"),
    [
        ("energy<-1.5", [0]),
        (" energy <= −1.5 ", [0, 1]),
        (["energy>-3", "energy>-1.7"], [1]),
        ("order>=2", [0]),
        ("energy=-1.50", [1]),
        ("energy=", [2, 3]),
        ("energy!=", [0, 1]),
        ("dopant=", [2, 3]),
        ("dopant!=Ni", [1, 2, 3]),
        (["dopant!=ni", "dopant!=Co"], [2, 3]),
        (["dopant=ni", "dopant=Co"], [0, 1]),
        ({"dopant": ["Ni", None], "state": "open"}, [2, 3]),
        ({"order": np.array([1, 2])}, [0, 1]),
        ("dopant==Ni", [0]),
        ("name==1+1", [0]),
        ("name=a<b", [1]),
        ("adsorbate=CO", [0]),
        ("adsorbate=oh", [2, 3]),
        ("smiles=C#[O]", [0]),
        ("smiles=[CH2]=O", [1]),
        ("smiles=OCC", [3]),
        *((f"facet={text}", [0, 3]) for text in ("111", "1 1 1", "(111)", "[1, 1, 1]")),
        *(({"facet": value}, [0, 3]) for value in (111, (1, 1, 1), [[1, 1, 1]])),
        ("facet=0 0 1", [1]),
        ("facet=(1 -1 0)", [2]),
        ({"polar": True}, [0]),
        ("polar=no", [1, 2]),
        ("polar!=true", [1, 2, 3]),
        ("state=running", []),
    ],
)
def test_conditions_match_equivalent_spellings(where, expected_rows, caplog):
    assert find_matching_rows(where) == expected_rows
    assert not caplog.records


@pytest.mark.parametrize(
    ("where", "warning"),
    [
        ("dopant=Nii", "did you mean Ni?"),
        ("dopant=Ni,Co", "a condition of its own"),
        ("adsorbate=co", "write CO or Co"),
        ("smiles=c1ccccc1", "No row has smiles"),
        ({"energy": "<-1.5"}, "'energy<-1.5'"),
        ("name=__import__('os').getcwd()", "No row has name"),
    ],
)
def test_unmatched_value_logs_a_warning(where, warning, caplog):
    assert find_matching_rows(where) == []
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("sigma", "KEY=VALUE"),
        ("energy<low", "one number"),
        ("energy<-1 and order>2", "one number"),
        ("dopant>3", "holds text"),
        ("state!=don", "mean done?"),
    ],
)
def test_malformed_condition_raises_input_error(where, message):
    with pytest.raises(InputError, match=message):
        find_matching_rows(where)


@pytest.mark.parametrize("where", [{"facet": 111, "state": "done"}, ["facet=111", "state=done"], "facet=111"])
def test_state_option_replaces_state_in_every_form_of_where(where):
    assert find_matching_rows(replace_state_condition(where, "open")) == [3]


def test_suggestion_among_many_names_is_short():
    indices = product(range(20), range(10), range(20))
    names = [f"Mo2C_101_t{termination}_Ni@Mo{host}_O_bridge{site}" for termination, host, site in indices]
    assert (
        suggest_spelling("Mo2C_101_t12_Ni@Mo3_O_brigde17", names)
        == "did you mean Mo2C_101_t12_Ni@Mo3_O_bridge17?"
    )
    assert len(suggest_spelling("zzz", names)) < 150
