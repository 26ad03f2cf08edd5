-- Format 1 of campaign.sqlite. Facts only: states and adsorption energies are derived in candidate_state.py.

CREATE TABLE runs (  -- one for each `start` or `resume`
    id INTEGER PRIMARY KEY,
    started TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    version TEXT NOT NULL,
    config TEXT NOT NULL,
    settings TEXT NOT NULL,
    seconds REAL NOT NULL DEFAULT 0,
    stop_reason TEXT
);

CREATE TABLE slabs (id INTEGER PRIMARY KEY, atoms TEXT NOT NULL);

CREATE TABLE placements (
    id INTEGER PRIMARY KEY,
    slab INTEGER NOT NULL REFERENCES slabs,
    numbers BLOB NOT NULL,
    positions BLOB NOT NULL
);

CREATE TABLE pool (  -- one column of a block of candidates: its distinct values, and an index for each row
    first_row INTEGER NOT NULL,
    part TEXT NOT NULL CHECK (part IN ('table', 'metadata')),
    name TEXT NOT NULL,
    codes BLOB NOT NULL,
    levels TEXT NOT NULL,
    UNIQUE (first_row, part, name)
);

CREATE TABLE vetoes (row INTEGER NOT NULL, reason TEXT NOT NULL, PRIMARY KEY (row, reason)) WITHOUT ROWID;

CREATE TABLE reactions (
    adsorbate TEXT PRIMARY KEY,
    gases TEXT NOT NULL,
    constant REAL NOT NULL,
    equation TEXT NOT NULL
);

CREATE TABLE picks (
    row INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    adsorbate TEXT NOT NULL,
    slab TEXT,
    "order" INTEGER NOT NULL UNIQUE,
    round INTEGER NOT NULL,
    labels INTEGER NOT NULL,
    expected REAL,
    spread REAL
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    role TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'running',
    total_energy REAL,
    reason TEXT,
    notes TEXT NOT NULL DEFAULT '[]',
    core_seconds REAL NOT NULL DEFAULT 0,
    force_calls INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    UNIQUE (role, name)
);

CREATE TABLE geometries (  -- apart from `jobs`, so that reading the energies does not read these
    job INTEGER PRIMARY KEY REFERENCES jobs,
    start TEXT NOT NULL,
    relaxed TEXT
);
