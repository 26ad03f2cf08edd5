import json

import pandas as pd

from catsieve import Campaign

CONFIG = """
[candidates]
source = "file"
path = {pool}
[objective]
rank = "candidate"
top = 81
[acquisition]
initial = 40
[simulator]
code = "replay"
labels = {labels}
[budget]
calculations = 600
"""


def test_600_calculations_find_most_of_the_strongest_sites_on_mo2c(shared, tmp_path):
    pool, labels = (shared / "mo2c-oxygen" / name for name in ("pool.extxyz.gz", "labels.csv"))
    (tmp_path / "config.toml").write_text(
        CONFIG.format(pool=json.dumps(str(pool)), labels=json.dumps(str(labels)))
    )
    campaign = Campaign(tmp_path / "config.toml")
    campaign.start()
    truth = pd.read_csv(labels).set_index("name")["adsorption_energy"]
    done = campaign.query(state="done").set_index("name")["energy"]
    assert done.equals(truth[done.index].rename("energy"))
    assert truth.nsmallest(81).index.isin(done.index).mean() >= 0.7
