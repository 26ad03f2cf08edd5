import os
import re
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB, SEARCH
from catsieve.loop.config import BATCH_KINDS, ClusterConfig
from catsieve.loop.executors.batch_queue import BATCH_SYSTEMS
from catsieve.loop.executors.batch_scripts import (
    build_job_script,
    build_worker_script,
    check_cluster,
    get_driver_address,
    quote_shell_word,
)

RESOURCES = {"nodes": 2, "ranks": 8, "threads": 3, "walltime": "1-06:00:00", "memory": "6GB", "queue": "long"}
EXPECTED_DIRECTIVES = {
    "slurm": "-J catsieve|-p long|-A 'a $b'|-t 30:00:00|--nodes=2|--ntasks=8|--cpus-per-task=3"
    "|--ntasks-per-node=4|--mem=6144M|--no-requeue",
    "pbs": "-N catsieve|-q long|-A 'a $b'|-l select=2:ncpus=12:mpiprocs=4:ompthreads=3:mem=6144MB"
    "|-l walltime=30:00:00|-S /bin/bash|-V|-j oe|-r n",
    "sge": "-N catsieve|-q long|-P 'a $b'|-l h_rt=30:00:00|-cwd|-j y|-S /bin/bash|-V|-r n|-pe mpi 24"
    "|-l h_vmem=512M",
    "lsf": "-J catsieve|-q long|-W 1800|-n 24|-R \"span[ptile=12]\"|-o lsf-%J.out|-rn|-M 6144MB|-P 'a $b'",
}


def parse_directives(script):
    return re.findall(r"^#(?:SBATCH|PBS|BSUB|\$) (.*)", script, re.MULTILINE)


@pytest.mark.parametrize("system_name", BATCH_KINDS)
def test_directives_request_the_calculations_resources(system_name, tmp_path):
    user_directives = ["#SBATCH -x one", "-y 'two'"]
    config = ClusterConfig(kind=system_name, account="a $b", directives=user_directives, **RESOURCES)
    expected = [*EXPECTED_DIRECTIVES[system_name].split("|"), "-x one", "-y 'two'"]
    assert parse_directives(build_worker_script(config, ADSORBED, tmp_path)) == expected
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("system_name", BATCH_KINDS)
def test_default_directives_request_no_memory_or_parallel_environment(system_name, tmp_path):
    script = build_worker_script(ClusterConfig(kind=system_name), CLEAN_SLAB, tmp_path)
    assert not re.search("mem|-M |-pe ", " ".join(parse_directives(script)))


def test_search_requests_one_rank_and_inherits_the_other_resources():
    script = build_job_script(ClusterConfig(kind="slurm", **RESOURCES), SEARCH, "true")
    assert {"--nodes=1", "--ntasks=1", "-p long"} <= set(parse_directives(script))


def test_torque_resource_request_replaces_select():
    config = ClusterConfig(kind="pbs", directives=["-l nodes=2:ppn=4"])
    assert "select" not in build_job_script(config, CLEAN_SLAB, "true")


@pytest.mark.parametrize("system_name", ["local", *BATCH_KINDS])
def test_script_runs_its_command_in_a_directory_with_shell_characters(system_name, tmp_path):
    directory = tmp_path / 'it\'s "a" $(touch no) `touch no` \\\r\n#$ -hold\n#BSUB -H'
    directory.mkdir()
    config = ClusterConfig(kind=system_name, setup="A=1\r\nexport B=$((A + 1))\r\n", **RESOURCES)
    script = build_job_script(config, CLEAN_SLAB, "env -0 >env", directory)
    assert parse_directives(script) == parse_directives(build_job_script(config, CLEAN_SLAB, "true"))

    is_batch = system_name in BATCH_KINDS
    job_variables = {BATCH_SYSTEMS[system_name].job_variable: "7.server"} if is_batch else {}
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=os.environ | job_variables, check=True)
    variables = dict(line.split("=", 1) for line in (directory / "env").read_text().split("\0") if line)
    assert variables["OMP_NUM_THREADS"] == "3"
    assert not list(tmp_path.rglob("no"))
    if is_batch:
        assert (variables["B"], variables["CATSIEVE_JOB"]) == ("2", f"{system_name}:7")
        assert int(variables["CATSIEVE_DEADLINE"]) == pytest.approx(time.time() + 30 * 3600 - 300, abs=60)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text("a \t\n\r'\"$`\\!*#é;"))
def test_quoted_text_is_one_shell_word_on_one_line(text):
    word = quote_shell_word(text)
    assert len(word.splitlines()) == 1
    assert subprocess.check_output(["bash", "-c", f"printf '[%s]' {word}"]).decode() == f"[{text}]"


def test_missing_submit_program_is_an_input_error_only_for_a_batch_system(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    check_cluster(ClusterConfig())
    with pytest.raises(InputError, match="no sbatch on PATH"):
        check_cluster(ClusterConfig(kind="slurm"))


def test_unknown_network_interface_is_an_input_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("sbatch", "squeue"):
        (tmp_path / name).touch(0o755)
    with pytest.raises(InputError, match=r"cluster\.interface"):
        check_cluster(ClusterConfig(kind="slurm", interface="none such"))


@pytest.mark.parametrize(
    ("interface", "hostname_address", "expected"),
    [(None, "10.0.1.1", "10.0.1.1"), (None, "127.0.1.1", "10.0.0.1"), ("lo", "10.0.1.1", "127.0.0.1")],
)
def test_driver_address_is_reachable_from_compute_nodes(monkeypatch, interface, hostname_address, expected):
    addresses = {"lo": "127.0.0.1", "eth0": "10.0.0.1", "ib0": "10.0.1.1"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: entries)
    monkeypatch.setattr("socket.gethostbyname", lambda _: hostname_address)
    assert get_driver_address(interface) == expected


@pytest.mark.parametrize("cluster_keys", [{"workers": 10_000}, {"gas": {"workers": 10_000}}])
def test_local_worker_count_is_limited_by_memory(monkeypatch, cluster_keys):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16e9))
    check_cluster(ClusterConfig(workers=80))
    with pytest.raises(InputError, match=r"cluster\.workers asks for 1000\d local workers.*at most 80"):
        check_cluster(ClusterConfig(**cluster_keys))
