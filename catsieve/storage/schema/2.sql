-- From format 1 to format 2: searches, imported runs, retries and pins.

ALTER TABLE picks ADD COLUMN why TEXT NOT NULL DEFAULT 'model';
UPDATE picks SET why = 'initial design' WHERE expected IS NULL;

ALTER TABLE jobs ADD COLUMN retry INTEGER NOT NULL DEFAULT 0;  -- until a retry is sent, the state is 'again'
ALTER TABLE jobs ADD COLUMN origin TEXT;  -- where an added run was read
ALTER TABLE jobs ADD COLUMN charged INTEGER NOT NULL DEFAULT 1;  -- to the budget of calculations

ALTER TABLE geometries ADD COLUMN task TEXT NOT NULL DEFAULT '{}';
ALTER TABLE geometries ADD COLUMN facts TEXT NOT NULL DEFAULT '{}';

CREATE TABLE pins (row INTEGER PRIMARY KEY);

CREATE TABLE history (calculations INTEGER PRIMARY KEY, confidence REAL NOT NULL);

CREATE TABLE archive (  -- every added run, whether or not it is one of the campaign's jobs
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    origin TEXT NOT NULL,
    record TEXT NOT NULL
);
