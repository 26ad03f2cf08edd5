import pytest
from pydantic import ValidationError

from catsieve.simulators.config import SimulatorConfig


@pytest.mark.parametrize(("code", "expected"), [("qe", "espresso"), ("pw.x", "espresso"), ("vsap", "vasp")])
def test_misspelled_code_gets_a_suggestion(code, expected):
    with pytest.raises(ValidationError, match=f"did you mean {expected}"):
        SimulatorConfig(code=code)
