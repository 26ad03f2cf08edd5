import os
import subprocess

import pytest

from catsieve.core.errors import InputError
from catsieve.core.jobs import Allocation
from catsieve.simulators.factory import check_executables_found


@pytest.fixture
def pool(build_adsorbed_slab, make_pool):
    return make_pool(build_adsorbed_slab())


@pytest.mark.parametrize(
    ("command", "expected"),
    [(None, "mpirun -np 8 vasp_std >"), ("srun -n {ranks} vasp_gam", "srun -n 8 vasp_gam >")],
)
def test_command_has_rank_count(make_vasp, command, expected):
    assert make_vasp(command=command).command(Allocation(8)).startswith(expected)


def test_environment_values_expand_only_their_own_variable(make_vasp, attempt_directory):
    text = 'it\'s $HOME `id` "$(id)"'
    simulator = make_vasp(command="printenv TEXT PATH", environment={"TEXT": text, "PATH": "/my $bin:$PATH"})
    subprocess.run(["bash", "-c", simulator.command()], cwd=attempt_directory, check=True)
    assert (attempt_directory / "vasp.out").read_text().splitlines() == [
        text,
        f"/my $bin:{os.environ['PATH']}",
    ]


@pytest.mark.parametrize(
    ("options", "expected_count"), [({}, 1), ({"command": "module load vasp && vasp_std"}, 0)]
)
def test_existing_executable_and_compound_command_are_accepted(make_vasp, pool, options, expected_count):
    facts = make_vasp(**options).check(pool)
    check_executables_found(facts)
    assert len(facts["programs"]) == expected_count


def test_missing_executable_is_named(make_vasp, pool):
    facts = make_vasp(command="nice --adjustment=1 /nowhere/vasp_std").check(pool)
    with pytest.raises(InputError, match="'/nowhere/vasp_std' is not found"):
        check_executables_found(facts)


def test_command_with_redirection_is_rejected(make_vasp, pool):
    with pytest.raises(InputError, match="redirections"):
        make_vasp(command="srun vasp_std > log").check(pool)
