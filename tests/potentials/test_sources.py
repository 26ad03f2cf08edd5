"""The resolution of `potential.model`, and the download of the default weights from a local server."""

import hashlib
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from catsieve.core.errors import InputError
from catsieve.potentials import model_files
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.model_files import fetch_default_model
from catsieve.potentials.sources import PotentialSource, resolve_potential

FILES = {"model.json": b"description", "state.pt": b"weights"}


def resolve(model, directory=Path(), is_dft=True, **keys):
    return resolve_potential(PotentialConfig(model=model, **keys), directory, is_dft)


@pytest.fixture(autouse=True)
def isolate_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("CATSIEVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CATSIEVE_WEIGHTS", str(tmp_path / "no-weights"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty directory, which a local server offers in place of the makers' repository."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(model_files, "DEFAULT_MODEL_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("CATSIEVE_WEIGHTS")
        yield directory
        server.shutdown()


@pytest.fixture
def filled_mirror(mirror, monkeypatch):
    """A mirror of FILES, whose digests replace those of the default model."""
    for name, content in FILES.items():
        (mirror / name).write_bytes(content)
        monkeypatch.setitem(model_files.DEFAULT_MODEL_DIGESTS, name, hashlib.sha256(content).hexdigest())
    return mirror


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_auto_downloads_pretrained_weights(mirror, pretrained_model, tmp_path):
    for name in FILES:
        (mirror / name).symlink_to(pretrained_model / name)
    source = resolve("auto")
    assert source.fingerprint == PotentialSource.from_directory(pretrained_model).fingerprint
    assert Path(source.directory).is_relative_to(tmp_path / "cache")
    assert source.credit.keys() == {"TensorNet", "MatPES"}


def test_cache_serves_later_calls_and_damaged_file_is_downloaded_again(filled_mirror):
    directory = fetch_default_model()
    (filled_mirror / "model.json").unlink()
    (directory / "state.pt").write_bytes(b"wei")
    assert read_files(fetch_default_model()) == FILES


def test_download_with_wrong_digest_is_not_cached(filled_mirror, tmp_path):
    (filled_mirror / "state.pt").write_bytes(b"other weights")
    with pytest.raises(InputError, match=r"state\.pt.*SHA-256"):
        fetch_default_model()
    assert read_files(tmp_path / "cache").keys() == {"model.json"}


def test_directory_in_environment_is_checked_and_used_in_place(filled_mirror, monkeypatch):
    monkeypatch.setenv("CATSIEVE_WEIGHTS", str(filled_mirror))
    assert fetch_default_model() == filled_mirror
    (filled_mirror / "state.pt").write_bytes(b"other weights")
    with pytest.raises(InputError, match="SHA-256"):
        fetch_default_model()


def test_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(model_files, "DOWNLOAD_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("CATSIEVE_WEIGHTS", f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(InputError, match="timed out"):
            fetch_default_model()


def test_missing_weights_are_warning_for_auto_and_error_by_name(mirror, caplog):
    assert resolve("auto") is None
    assert "Running without the potential" in caplog.text
    with pytest.raises(InputError, match=r"potential\.model: .*404.*CATSIEVE_WEIGHTS"):
        resolve("tensornet")


def test_none_and_auto_without_dft_are_silent(caplog):
    assert resolve("none") is None
    assert resolve("auto", is_dft=False) is None
    assert not caplog.text


def test_model_directory_is_relative_to_config(tiny_model, tmp_path):
    (tmp_path / "tuned.v2").symlink_to(tiny_model)
    assert resolve("tuned.v2", tmp_path) == PotentialSource.from_directory(tiny_model)


@pytest.mark.parametrize(
    ("model", "parameters", "message"),
    [
        ("tensornett", {}, "potential.model: there is no directory .* tensornet"),
        ("models/v1.0", {}, "potential.model: there is no directory"),
        (".", {}, "potential.model: .* is not a model directory"),
        ("absent_package.Calculator", {}, "potential.model: cannot import"),
        ("tensornet", {"cutoff": 3}, "potential.parameters is for an ASE calculator"),
        ("gfn1-xtb", {"cutoff": 3}, "potential.parameters: unknown keyword cutoff"),
    ],
)
def test_unusable_model_is_refused(tmp_path, model, parameters, message):
    with pytest.raises(InputError, match=message):
        resolve(model, tmp_path, parameters=parameters)


def test_fingerprint_follows_parameters_their_files_and_module(tmp_path):
    module = tmp_path / "fingerprinted.py"
    module.write_text("def build(weights, scale=1): ...")
    weights = tmp_path / "weights.bin"
    weights.write_bytes(b"first")

    def get_fingerprint(**parameters):
        return resolve(
            "fingerprinted:build", tmp_path, parameters={"weights": str(weights), **parameters}
        ).fingerprint

    fingerprints = [get_fingerprint(), get_fingerprint(scale=2)]
    assert get_fingerprint() == fingerprints[0]
    weights.write_bytes(b"second")
    fingerprints.append(get_fingerprint())
    module.write_text("def build(weights, scale=3): ...")
    assert len({*fingerprints, get_fingerprint()}) == 4


def test_resolving_model_directory_imports_no_torch(tiny_model):
    script = f"""
import pathlib, sys
from catsieve.potentials.relaxation import PotentialSource
source = PotentialSource.from_directory(pathlib.Path({str(tiny_model)!r}))
print(source.find_unsupported(["Pt"]), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['Pt'] False\n"
