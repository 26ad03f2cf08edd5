"""A ranking before any DFT, for a campaign whose candidates wait for the relaxation of its bulk.

`campaign prerelax` then ranks the slabs of the given cell, as a campaign of its own in a subdirectory.
"""

from contextlib import closing
from pathlib import Path

from catsieve.campaigns.config import Config
from catsieve.storage.database import DATABASE_FILE
from catsieve.storage.store import Store

PREVIEW_DIRECTORY = "preview"
PREVIEW_NOTE = "The bulk is not relaxed yet, so these slabs are cut from the bulk file's lattice"


def make_preview_config(config: Config) -> Config:
    """Return `config` with its bulk as given, and with the preview's directory."""
    candidates = config.candidates.model_copy(update={"relax_bulk": False})
    return config.model_copy(
        update={"candidates": candidates, "directory": config.directory / PREVIEW_DIRECTORY}
    )


def find_preview_config(config: Config) -> Config | None:
    """Return the config of the ranked preview, if that exists and the campaign has no candidates yet."""
    has_preview = (config.directory / PREVIEW_DIRECTORY / DATABASE_FILE).exists()
    return make_preview_config(config) if has_preview and not has_pool(config.directory) else None


def has_pool(directory: Path) -> bool:
    """Return whether the campaign in `directory` has stored any candidate."""
    store = Store.open(directory)
    if store is None:
        return False
    with closing(store):
        return store.has_pool()
