"""The result tables of a campaign that has no stored pool yet."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from catsieve.campaigns.config import Config
from catsieve.campaigns.queries.tables import ResultTables
from catsieve.candidates.source_factory import make_source
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop.source_sync import synchronize_reactions
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import append_pool
from catsieve.structures.pool import Pool


@contextmanager
def open_preview(config: Config) -> Iterator[ResultTables]:
    """Enumerate the candidates of `config` into a temporary store, and yield its result tables.

    The campaign's directory is not touched, and no DFT code or pseudopotential is needed.

    Raises:
        InputError: If `[candidates]` or `[references]` is invalid.
    """
    pool = make_source(config.candidates, config.seed).preview()
    is_replay = config.simulator and config.simulator.code == "replay"
    with TemporaryDirectory(prefix="catsieve-") as directory, closing(Store.create(Path(directory))) as store:
        with store.transaction():
            append_pool(store, Pool.empty(), pool)
            if not is_replay:
                synchronize_reactions(
                    store, CampaignState(store), GasReferenceScheme(config.references), pool
                )
        yield ResultTables(store, config.objective, config.references)
