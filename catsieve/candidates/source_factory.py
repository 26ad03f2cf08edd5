"""Construction of the candidate source that a config selects, including plug-in sources."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ase import Atoms

from catsieve.candidates.config import CandidatesConfig, FileConfig, MinimaHoppingConfig, PluginConfig
from catsieve.candidates.frame_pool import StaticSource, build_pool_from_frames, read_pool
from catsieve.candidates.source import Source
from catsieve.core.errors import InputError
from catsieve.core.plugins import load_plugin
from catsieve.structures.moments import adopt_moments
from catsieve.structures.pool import Pool
from catsieve.structures.structure_files import check_frame

MAX_PLUGIN_FRAME_COUNT = 500_000


def make_source(config: CandidatesConfig, seed: int = 0, bulk: Atoms | None = None) -> Source:
    """Return the source that `config` selects. Built-in sources read their files on first use.

    Args:
        config: The [candidates] section.
        seed: The random seed of searches.
        bulk: A crystal to use instead of the file `config.bulk`.

    Raises:
        InputError: If a plug-in cannot be imported or called.
    """
    if isinstance(config, FileConfig):
        build_pool = partial(read_pool, config.path, config.surface_tolerance, config.calculated_moments)
        return StaticSource(build_pool, "candidates.path")
    if isinstance(config, PluginConfig):
        return _make_plugin_source(config)
    if isinstance(config, MinimaHoppingConfig):
        from catsieve.candidates.hopping.source import MinimaHoppingSource  # imports RDKit

        return MinimaHoppingSource(config, seed, bulk)
    from catsieve.candidates.doped_sites import DopedSitesSource  # imports spglib

    return DopedSitesSource(config, bulk)


def _make_plugin_source(config: PluginConfig) -> Source:
    """Call the user's class or function, which returns a `Source` or an iterable of tagged Atoms."""
    config_key = f"candidates.source: {config.source}"
    factory = load_plugin(config.source, config.modules, "candidates.source", "my_module:MySource")
    with _wrap_plugin_errors(f"{config_key}: "):
        returned = factory(**config.options)
    if isinstance(returned, Source):
        return returned

    def build_pool() -> Pool:
        frames = _collect_frames(returned, config.calculated_moments)
        return build_pool_from_frames(frames, surface_tolerance=config.surface_tolerance)

    return StaticSource(build_pool, config_key)


def _collect_frames(returned: Any, calculated_moments: bool) -> list[Atoms]:
    """Return validated copies of the frames that a plug-in `returned`."""
    advice = "yield one ase.Atoms for each candidate, with its adsorbate tagged 2"
    if isinstance(returned, Atoms) or not isinstance(returned, Iterable):
        raise InputError(f"it returned one {type(returned).__name__}; {advice}")
    frames: list[Atoms] = []
    with _wrap_plugin_errors(""):
        for frame_number, frame in enumerate(returned, start=1):
            label = f"frame {frame_number}"
            if not isinstance(frame, Atoms):
                raise InputError(f"{label} is a {type(frame).__name__}; {advice}")
            if frame_number > MAX_PLUGIN_FRAME_COUNT:
                raise InputError(
                    f"it yields more than the limit of {MAX_PLUGIN_FRAME_COUNT:,} frames; yield fewer"
                )
            check_frame(frame, label)
            frame_copy = frame.copy()  # a generator can mutate one Atoms object and yield it again
            adopt_moments(frame_copy, label, calculated_moments, frame.calc)
            frames.append(frame_copy)
    return frames


@contextmanager
def _wrap_plugin_errors(prefix: str) -> Iterator[None]:
    """Convert any exception from the user's code to an InputError whose message starts with `prefix`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{prefix}it raised {type(error).__name__}: {error}; correct it, or candidates.options"
        ) from error
