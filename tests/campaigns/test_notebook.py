import asyncio

import pytest
from ase.build import bulk

from catsieve import Campaign

CONFIG = """
references = { O = "O2" }
candidates = { bulk = "Cu.cif", miller = "111", adsorbates = "O", layers = 2, repeat = [2, 2] }
simulator = { code = "ase", calculator = "ase.calculators.emt.EMT" }
cluster = { workers = 1 }
budget = { calculations = 3 }
"""


@pytest.mark.slow
def test_campaign_runs_inside_a_running_event_loop(tmp_path):
    """Jupyter runs each cell in an event loop, and the Dask scheduler needs a separate one."""
    bulk("Cu", cubic=True).write(tmp_path / "Cu.cif")
    (tmp_path / "config.toml").write_text(CONFIG)

    async def run_cell():
        loop = asyncio.get_running_loop()
        campaign = Campaign(tmp_path / "config.toml")
        stop_reason = campaign.start()
        await asyncio.sleep(0)
        assert asyncio.get_event_loop() is loop
        return stop_reason, campaign.query(state="done")

    stop_reason, rows = asyncio.run(run_cell())
    assert stop_reason.startswith("budget spent")
    assert len(rows) == 1
    assert rows["energy"][0] < 0
