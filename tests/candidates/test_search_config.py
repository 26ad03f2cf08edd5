import pytest
from pydantic import ValidationError

from catsieve.candidates.search_config import BUILT_IN_CALCULATORS, SearchConfig, SearchTask
from catsieve.potentials.calculators import PACKAGED_CALCULATORS


def make_released_task_record(calculator, modules):
    """Return a `Job.task` as released versions store it."""
    return {
        "smiles": "C[O]",
        "seed": 7,
        "network": ["[CH2]O"],
        "search": {
            "calculator": calculator,
            "parameters": {},
            "slater_koster": None,
            "command": "dftb+",
            "modules": str(modules),
            "minima": 50,
            "force_calls": 600,
            "fmax": 0.05,
        },
        "method": {"calculator": calculator, "parameters": {}},
    }


@pytest.mark.parametrize("calculator", ["gfn1-xtb", "gfn2-xtb", "chgnet", "ase.calculators.emt.EMT"])
def test_new_task_equals_released_record(calculator, tmp_path):
    record = make_released_task_record(calculator, tmp_path)
    config = SearchConfig(calculator=calculator, modules=tmp_path)
    task = SearchTask("C[O]", 7, ["[CH2]O"], config.model_dump(mode="json"), config.describe_method())
    assert list(task.to_record().items()) == list(record.items())
    assert SearchTask.from_record(record) == task


@pytest.mark.parametrize(
    ("calculator", "class_name"),
    [
        ("gfn1-xtb", "XtbCalculator"),
        ("gfn2-xtb", "XtbCalculator"),
        ("ase.calculators.emt.EMT", "EMT"),
        ("ase.calculators.emt:EMT", "EMT"),
    ],
)
def test_released_task_builds_its_calculator(calculator, class_name, tmp_path):
    config = SearchTask.from_record(make_released_task_record(calculator, tmp_path)).parse_config()
    assert type(config.make_calculator_factory().build_calculator(tmp_path)).__name__ == class_name


def test_every_built_in_name_has_a_factory():
    assert set(BUILT_IN_CALCULATORS) == {"dftb+", "tensornet", *PACKAGED_CALCULATORS}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"calculator": "dftb"}, "use one of"),
        ({"calculator": "DFTB+"}, "slater_koster"),
        ({"slater_koster": "set"}, r'calculator = "dftb\+"'),
    ],
)
def test_inconsistent_keys_are_rejected(keys, message):
    with pytest.raises(ValidationError, match=message):
        SearchConfig(**keys)


def test_method_ignores_limits_and_solver_keywords():
    config = SearchConfig(minima=3, force_calls=9, parameters={"max_iterations": 9})
    assert config.describe_method() == SearchConfig().describe_method()


def test_method_includes_physical_keywords():
    config = SearchConfig(parameters={"electronic_temperature": 500})
    assert config.describe_method() != SearchConfig().describe_method()
