"""A campaign's progress and status, for the live display and for `status`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from catsieve.loop.lock import DriverLock
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.prerelaxations import read_potential_usage
from catsieve.storage.store import Store

ProgressCallback = Callable[[dict[str, Any]], None]


def get_progress(state: CampaignState) -> dict[str, Any]:
    """Return the counts of candidates and jobs in `state`, and the cost of DFT and of the potential."""
    return {
        "candidates": len(state.state_codes),
        "calculations": state.finished_calculation_count,
        "searches": state.finished_search_count,
        "running": len(state.running_jobs),
        "states": state.count_states(),
        "core_hours": state.core_seconds / 3600,
        "force_calls": state.force_calls,
        "potential": read_potential_usage(state.store),
    }


def get_status(store: Store) -> dict[str, Any]:
    """Return the progress in `store`, with the driver's state, the budget and the reference reactions."""
    # Check the lock first, because a driver stores its stop reason before it exits.
    owner = DriverLock(store.directory).get_owner()
    with store.transaction():
        state = CampaignState(store)
        sessions = store.read_sessions()
    finished_counts = Counter(role for (role, _), result in state.results.items() if result)
    return get_progress(state) | {
        "stop_reason": sessions[-1].stop_reason if sessions and not owner else None,
        "driver_alive": owner is not None,
        "driver": owner and {"host": owner.host, "pid": owner.pid},
        "calculations_by_role": dict(finished_counts),
        "model_guided_rounds": len({pick.round for pick in state.picks if pick.reason == "model"}),
        "hours": sum(session.seconds for session in sessions) / 3600,
        "budget": sessions[-1].config.get("budget") if sessions else None,
        "references": {name: reaction.equation for name, reaction in state.reactions.items()},
    }
