-- From format 2 to format 3: relaxations on a potential, DFT steps, and jobs that pause.

ALTER TABLE jobs ADD COLUMN max_force_calls INTEGER;  -- of its latest submission
-- The latest pause, which is kept while the job continues. The job's cost includes it.
ALTER TABLE jobs ADD COLUMN estimated_energy REAL;
ALTER TABLE jobs ADD COLUMN estimate_sigma REAL;
ALTER TABLE jobs ADD COLUMN paused_seconds REAL NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN paused_calls INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN paused_attempts INTEGER NOT NULL DEFAULT 0;

CREATE TABLE screenings (  -- picks that got a limit on their force calls; 0 once it is lifted
    name TEXT PRIMARY KEY,
    max_force_calls INTEGER NOT NULL,
    first_estimate REAL,
    first_sigma REAL
);

CREATE TABLE steps (  -- all force calls of one run, as one array
    role TEXT NOT NULL,
    name TEXT NOT NULL,
    retry INTEGER NOT NULL,
    atoms TEXT NOT NULL,
    steps BLOB NOT NULL,
    UNIQUE (role, name, retry)
);

CREATE TABLE potential (  -- at most one row
    source TEXT NOT NULL,
    reference_config TEXT NOT NULL,
    weight REAL
);

CREATE TABLE prerelaxations (
    fingerprint TEXT NOT NULL,
    row INTEGER NOT NULL,
    energy REAL,
    start_energy REAL,
    is_converged INTEGER NOT NULL,
    anomaly TEXT,
    minimum TEXT NOT NULL,
    positions BLOB NOT NULL,
    features BLOB NOT NULL,
    feature_changes BLOB NOT NULL,
    UNIQUE (fingerprint, row)
);

CREATE TABLE background_jobs (  -- one for each run that has ended
    role TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    core_seconds REAL NOT NULL,
    force_calls INTEGER NOT NULL
);
