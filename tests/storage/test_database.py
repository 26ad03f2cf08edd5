"""Readers and the writer where file locks are missing or local to a host."""

import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from catsieve import Campaign
from catsieve.storage.database import DATABASE_FILE, JOURNAL_FILE, StoreDamagedError
from catsieve.storage.store import Store, check_store, open_snapshot

# With LOCK_ERRNO=0, every lock is granted and none is seen, as between two hosts.
LOCK_SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#define WRAP(name) int name(int descriptor, int command, ...) { \\
    va_list arguments; va_start(arguments, command); \\
    struct flock *lock = va_arg(arguments, struct flock *); va_end(arguments); \\
    if (command != F_GETLK && command != F_SETLK && command != F_SETLKW) \\
        return ((int (*)(int, int, ...)) dlsym(RTLD_NEXT, #name))(descriptor, command, lock); \\
    if ((errno = atoi(getenv("LOCK_ERRNO")))) return -1; \\
    if (command == F_GETLK) lock->l_type = F_UNLCK; \\
    return 0; }
WRAP(fcntl)
WRAP(fcntl64)
"""

# After commit N, the history has N rows, N to N + 1999 are vetoed, and there are N slabs.
COUNTING_WRITER = """
import itertools, pathlib, sys, time
from catsieve.storage.store import Store
store = Store.open(pathlib.Path(sys.argv[1]), write=True)
for number in itertools.count(1):
    with store.transaction():
        store.write_confidence(number, 0.5)
        store.replace_vetoes("test", range(number, number + 2000))
        store.connection.execute("INSERT INTO slabs (atoms) VALUES (json_quote(?))", ("x" * 5000,))
    if number == 1:
        print(flush=True)
    time.sleep(0.002 * (number % 8))
"""

KILLED_WRITER = """
import os, pathlib, sys
from catsieve.storage.store import Store
store = Store.open(pathlib.Path(sys.argv[1]), write=True)
store.connection.executescript("PRAGMA cache_spill = ON; PRAGMA cache_size = 1")  # spill pages at once
with store.transaction():
    store.replace_vetoes("test", range(50_000))
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def make_lock_environment(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("emulating file locks needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("shim") / "locks.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=LOCK_SHIM, text=True, check=True)
    return lambda error_number: os.environ | {"LD_PRELOAD": str(library), "LOCK_ERRNO": str(error_number)}


def read_files(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


def test_reader_sees_whole_commits_and_writer_survives_with_host_local_locks(tmp_path, make_lock_environment):
    Store.create(tmp_path).close()
    command = [sys.executable, "-c", COUNTING_WRITER, tmp_path]
    with subprocess.Popen(command, env=make_lock_environment(0), stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            commit_numbers = set()
            while len(commit_numbers) < 60:
                assert writer.poll() is None
                with open_snapshot(tmp_path) as store:
                    number = len(store.read_confidence_history())
                    assert store.read_vetoed_rows().tolist() == list(range(number, number + 2000))
                    slabs = store.connection.execute("SELECT count(*), sum(json_valid(atoms)) FROM slabs")
                    assert slabs.fetchone() == (number, number)
                commit_numbers.add(number)
        finally:
            writer.kill()
    check_store(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("error_name", ["ENOLCK", "ENOSYS"])
def test_campaign_runs_without_file_locks(tmp_path, write_replay, make_lock_environment, error_name):
    config = write_replay(tmp_path)
    config.write_text(config.read_text().replace("calculations = 12", "calculations = 1"))
    script = "import sys, json, catsieve; c = catsieve.Campaign(sys.argv[1]); c.start(); c.veto('Rh-ontop'); "
    script += "print(json.dumps(c.status()))"
    environment = make_lock_environment(getattr(errno, error_name))
    command = [sys.executable, "-c", script, config]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, timeout=300).stdout
    assert json.loads(output)["calculations"] == 1
    assert json.loads(output) == Campaign(config).status()


def test_reader_leaves_hot_journal_for_next_writer(tmp_path):
    with closing(Store.create(tmp_path)) as store:
        store.replace_vetoes("test", [7])
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path]).returncode == -9
    before = read_files(tmp_path)
    assert before.keys() == {DATABASE_FILE, JOURNAL_FILE}

    with open_snapshot(tmp_path) as reader:
        assert reader.read_vetoes() == {7: "test"}
    check_store(tmp_path)
    assert read_files(tmp_path) == before

    with closing(Store.open(tmp_path, write=True)) as writer:
        assert writer.read_vetoes() == {7: "test"}
    assert not (tmp_path / JOURNAL_FILE).exists()


def test_reader_needs_no_write_permission(tmp_path):
    Store.create(tmp_path).close()
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path])
    # Without this capability, root too obeys permissions.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    script = """
import os, pathlib, sys
from catsieve.storage.store import Store
assert not os.access(sys.argv[1], os.W_OK, effective_ids=True)
assert Store.open(pathlib.Path(sys.argv[1])).read_vetoes() == {}
"""
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("root ignores permissions")
    for path in tmp_path.iterdir():
        path.chmod(0o444)
    tmp_path.chmod(0o555)
    assert subprocess.run([*prefix, sys.executable, "-c", script, tmp_path]).returncode == 0


def test_snapshot_is_read_only_and_ignores_open_and_later_transactions(tmp_path):
    with closing(Store.create(tmp_path)) as writer:
        writer.replace_pins([1])
        with writer.transaction():
            writer.replace_vetoes("test", range(300_000))  # more than SQLite's page cache holds
            reader = Store.open(tmp_path)
        writer.replace_pins([2])
    with closing(reader):
        assert (reader.read_pins(), reader.read_vetoes()) == ({1}, {})
        with pytest.raises(Exception, match="readonly"):
            reader.replace_pins([3])


def test_unrelated_database_is_reported_as_damaged(tmp_path):
    with closing(Store.create(tmp_path)) as store:
        store.connection.execute("PRAGMA user_version = 0")
    with pytest.raises(StoreDamagedError):
        Store.open(tmp_path)
