-- Written by `suggest` of catsieve 0.3.0, without the fingerprints of GPAW's setups.
BEGIN TRANSACTION;
CREATE TABLE archive (  -- every added run, whether or not it is one of the campaign's jobs
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    origin TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE TABLE geometries (  -- apart from `jobs`, so that reading the energies does not read these
    job INTEGER PRIMARY KEY REFERENCES jobs,
    start TEXT NOT NULL,
    relaxed TEXT
, task TEXT NOT NULL DEFAULT '{}', facts TEXT NOT NULL DEFAULT '{}');
INSERT INTO "geometries" VALUES(1,'{"cell":[[0.0,0.0,0.0],[0.0,0.0,0.0],[0.0,0.0,0.0]],"pbc":[false,false,false],"constraints":[],"numbers":[1,1],"positions":[[0.0,0.0,0.368583],[0.0,0.0,-0.368583]],"initial_magmoms":[0.0,0.0]}',NULL,'{}','{}');
INSERT INTO "geometries" VALUES(2,'{"cell":[[2.9486352775479028,5.397156219765092e-17,0.0],[-1.4743176387739514,2.553593056851463,0.0],[0.0,0.0,18.61132593378111]],"pbc":[true,true,false],"constraints":[{"name":"FixAtoms","kwargs":{"indices":[0,1]}}],"numbers":[8,28,8,28],"positions":[[0.0,0.0,5.0],[1.4743176387739514,0.8511976856171543,6.203775311260369],[0.0,1.7023953712343087,7.407550622520739],[0.0,0.0,8.611325933781108]],"tags":[0,0,0,1]}',NULL,'{}','{}');
INSERT INTO "geometries" VALUES(3,'{"cell":[[2.9486352775479028,5.397156219765092e-17,0.0],[-1.4743176387739514,2.553593056851463,0.0],[0.0,0.0,18.61132593378111]],"pbc":[true,true,false],"constraints":[{"name":"FixAtoms","kwargs":{"indices":[0,1]}}],"numbers":[8,28,8,28,1],"positions":[[0.0,0.0,5.0],[1.4743176387739514,0.8511976856171543,6.203775311260369],[0.0,1.7023953712343087,7.407550622520739],[0.0,0.0,8.611325933781108],[0.046616367280301725,1.7204761428325568,9.21132593378111]],"tags":[0,0,0,1,2]}',NULL,'{}','{}');
INSERT INTO "geometries" VALUES(4,'{"cell":[[2.9486352775479028,5.397156219765092e-17,0.0],[-1.4743176387739514,2.553593056851463,0.0],[0.0,0.0,18.61132593378111]],"pbc":[true,true,false],"constraints":[{"name":"FixAtoms","kwargs":{"indices":[0,1]}}],"numbers":[28,8,28,8],"positions":[[0.0,-5.705074026486473e-17,5.0],[1.4743176387739514,0.8511976856171543,6.203775311260369],[0.0,1.7023953712343085,7.407550622520739],[0.0,0.0,8.611325933781108]],"tags":[0,0,0,1]}',NULL,'{}','{}');
INSERT INTO "geometries" VALUES(5,'{"cell":[[2.9486352775479028,5.397156219765092e-17,0.0],[-1.4743176387739514,2.553593056851463,0.0],[0.0,0.0,18.61132593378111]],"pbc":[true,true,false],"constraints":[{"name":"FixAtoms","kwargs":{"indices":[0,1]}}],"numbers":[28,8,28,8,1],"positions":[[0.0,-5.705074026486473e-17,5.0],[1.4743176387739514,0.8511976856171543,6.203775311260369],[0.0,1.7023953712343085,7.407550622520739],[0.0,0.0,8.611325933781108],[1.520934006054253,0.018080771598248127,9.211325933781108]],"tags":[0,0,0,1,2]}',NULL,'{}','{}');
CREATE TABLE history (calculations INTEGER PRIMARY KEY, confidence REAL NOT NULL);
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
    attempts INTEGER NOT NULL DEFAULT 0, retry INTEGER NOT NULL DEFAULT 0, origin TEXT, charged INTEGER NOT NULL DEFAULT 1,
    UNIQUE (role, name)
);
INSERT INTO "jobs" VALUES(1,'gas','H2','running',NULL,NULL,'[]',0.0,0,0,0,NULL,1);
INSERT INTO "jobs" VALUES(2,'slab','NiO_111_t1','running',NULL,NULL,'[]',0.0,0,0,0,NULL,1);
INSERT INTO "jobs" VALUES(3,'adsorbed','NiO_111_t1_H_threefold2','running',NULL,NULL,'[]',0.0,0,0,0,NULL,1);
INSERT INTO "jobs" VALUES(4,'slab','NiO_111_t2','running',NULL,NULL,'[]',0.0,0,0,0,NULL,1);
INSERT INTO "jobs" VALUES(5,'adsorbed','NiO_111_t2_H_bridge1','running',NULL,NULL,'[]',0.0,0,0,0,NULL,1);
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
, why TEXT NOT NULL DEFAULT 'model');
INSERT INTO "picks" VALUES(7,'NiO_111_t1_H_threefold2','H','NiO_111_t1',1,1,0,NULL,NULL,'initial design');
INSERT INTO "picks" VALUES(9,'NiO_111_t2_H_bridge1','H','NiO_111_t2',2,1,0,NULL,NULL,'initial design');
CREATE TABLE pins (row INTEGER PRIMARY KEY);
CREATE TABLE placements (
    id INTEGER PRIMARY KEY,
    slab INTEGER NOT NULL REFERENCES slabs,
    numbers BLOB NOT NULL,
    positions BLOB NOT NULL
);
INSERT INTO "placements" VALUES(0,0,X'01000000',X'A1BCDAB919DEA73F4CBECD0AC483923F344040FDB4442140');
INSERT INTO "placements" VALUES(1,0,X'01000000',X'5A0976E5BE55F83F6E6AD227DDE0F73FD26EC0F07F1B2040');
INSERT INTO "placements" VALUES(2,0,X'01000000',X'409B57ADE78FF03F54FCB3EF051BF03FB92E09BAFF3F1F40');
INSERT INTO "placements" VALUES(3,0,X'01000000',X'5A0976E5BE55F83F4CBECD0AC483923F3DEF03BFB5C01E40');
INSERT INTO "placements" VALUES(4,1,X'01000000',X'A1BCDAB919DEA73F4CBECD0AC483923FFC8001952F522440');
INSERT INTO "placements" VALUES(5,1,X'01000000',X'5A0976E5BE55F83F54BECD0AC483923F6A384377D56D2240');
INSERT INTO "placements" VALUES(6,1,X'01000000',X'5A0976E5BE55F83F8C701B0E21D1EB3FE7C5ACE9326C2240');
INSERT INTO "placements" VALUES(7,1,X'01000000',X'A1BCDAB919DEA73F9339F0FD1187FB3FE7C5ACE9326C2240');
INSERT INTO "placements" VALUES(8,2,X'01000000',X'A1BCDAB919DEA73F4CBECD0AC483923F9FAF8188FA282340');
INSERT INTO "placements" VALUES(9,2,X'01000000',X'5A0976E5BE55F83F54BECD0AC483923FE6C5ACE9326C2240');
INSERT INTO "placements" VALUES(10,2,X'01000000',X'590976E5BE55F83F8A701B0E21D1EB3FE6C5ACE9326C2240');
INSERT INTO "placements" VALUES(11,2,X'01000000',X'A1BCDAB919DEA73F9139F0FD1187FB3FE6C5ACE9326C2240');
CREATE TABLE pool (  -- one column of a block of candidates: its distinct values, and an index for each row
    first_row INTEGER NOT NULL,
    part TEXT NOT NULL CHECK (part IN ('table', 'metadata')),
    name TEXT NOT NULL,
    codes BLOB NOT NULL,
    levels TEXT NOT NULL,
    UNIQUE (first_row, part, name)
);
INSERT INTO "pool" VALUES(0,'table','name',X'000000000100000002000000030000000400000005000000060000000700000008000000090000000A0000000B000000','["NiO_100_t1_H_top1", "NiO_100_t1_H_top2", "NiO_100_t1_H_bridge1", "NiO_100_t1_H_fourfold1", "NiO_111_t1_H_top1", "NiO_111_t1_H_bridge1", "NiO_111_t1_H_threefold1", "NiO_111_t1_H_threefold2", "NiO_111_t2_H_top1", "NiO_111_t2_H_bridge1", "NiO_111_t2_H_threefold1", "NiO_111_t2_H_threefold2"]');
INSERT INTO "pool" VALUES(0,'table','group',X'000000000000000000000000000000000100000001000000010000000100000002000000020000000200000002000000','["NiO_100_t1_H", "NiO_111_t1_H", "NiO_111_t2_H"]');
INSERT INTO "pool" VALUES(0,'table','surface',X'000000000000000000000000000000000100000001000000010000000100000002000000020000000200000002000000','["NiO_100_t1", "NiO_111_t1", "NiO_111_t2"]');
INSERT INTO "pool" VALUES(0,'table','pristine',X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','[""]');
INSERT INTO "pool" VALUES(0,'table','adsorbate',X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','["H"]');
INSERT INTO "pool" VALUES(0,'table','placement',X'000000000100000002000000030000000400000005000000060000000700000008000000090000000A0000000B000000','[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]');
INSERT INTO "pool" VALUES(0,'table','host_atom',X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','[-1]');
INSERT INTO "pool" VALUES(0,'table','dopant_number',X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','[0]');
INSERT INTO "pool" VALUES(0,'metadata','facet',X'000000000000000000000000000000000100000001000000010000000100000001000000010000000100000001000000','["100", "111"]');
INSERT INTO "pool" VALUES(0,'metadata','termination',X'000000000000000000000000000000000000000000000000000000000000000001000000010000000100000001000000','[1, 2]');
INSERT INTO "pool" VALUES(0,'metadata','polar',X'000000000000000000000000000000000100000001000000010000000100000001000000010000000100000001000000','[false, true]');
INSERT INTO "pool" VALUES(0,'metadata','dopant',X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','[""]');
INSERT INTO "pool" VALUES(0,'metadata','dopant_layer',X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','[0]');
INSERT INTO "pool" VALUES(0,'metadata','site',X'000000000000000001000000020000000000000001000000030000000300000000000000010000000300000003000000','["top", "bridge", "fourfold", "threefold"]');
INSERT INTO "pool" VALUES(0,'metadata','dopant_shell',X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','[0]');
CREATE TABLE reactions (
    adsorbate TEXT PRIMARY KEY,
    gases TEXT NOT NULL,
    constant REAL NOT NULL,
    equation TEXT NOT NULL
);
INSERT INTO "reactions" VALUES('H','{"H2": 0.5}',0.0,'* + 1/2 H2 -> H*');
CREATE TABLE runs (  -- one for each `start` or `resume`
    id INTEGER PRIMARY KEY,
    started TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    version TEXT NOT NULL,
    config TEXT NOT NULL,
    settings TEXT NOT NULL,
    seconds REAL NOT NULL DEFAULT 0,
    stop_reason TEXT
);
INSERT INTO "runs" VALUES(1,'2027-01-07 16:01:07','0.3.0','{"seed": 0, "directory": "/study", "candidates": {"source": "doped-sites", "bulk": "/study/NiO.cif", "slabs": [], "miller": [[1, 0, 0], [1, 1, 1]], "max_index": null, "host": "Ni", "dopants": [], "subsurface": false, "relax_bulk": false, "thickness": 4.0, "layers": null, "fixed_layers": null, "vacuum": null, "image_distance": null, "repeat": [1, 1], "plane_tolerance": 0.001, "adsorbates": ["H"]}, "objective": {"goal": "lowest", "rank": "group", "top": null, "range": null, "quantity": "energy", "descriptor": null, "corrections": {}}, "references": {}, "surrogate": {"model": "auto", "head": null, "members": null, "epochs": null, "device": "auto", "start_from": null, "lcg": {"shells": 2, "margin": 0.5, "atom_features": "classes", "adsorption_distances": true, "lattice_distances": true, "width": 32, "steps": 9, "dropout": 0.1, "readout": "set2set", "layers": [256, 32, 256], "learning_rate": 0.001, "batch": 70}, "options": {}}, "acquisition": {"function": "auto", "initial": 20, "batch": 20, "confidence": 0.95, "each": false, "window": null, "cheap_window": 1.0, "first_round": 3, "check_winners": 3, "siblings": true, "stop_early": true}, "simulator": {"code": "gpaw", "command": null, "environment": {}, "pseudopotentials": null, "fingerprints": {}, "calculator": null, "modules": "/study", "labels": null, "parameters": {}, "gas_parameters": {}, "bulk_parameters": {}, "elements": {}, "fmax": 0.05, "max_steps": 200, "scf_tolerance": 0.0001, "kpoint_spacing": 0.25, "spin": "auto", "dipole": true, "dispersion": null, "gas_vacuum": 6.0}, "cluster": {"kind": "local", "workers": 2, "nodes": 1, "ranks": 1, "threads": 1, "walltime": "24:00:00", "timeout": null, "account": null, "queue": null, "memory": null, "directives": [], "setup": [], "parallel_environment": "mpi", "interface": null, "gas": {"workers": null, "nodes": null, "ranks": null, "threads": null, "walltime": null, "timeout": null, "account": null, "queue": null, "memory": null, "directives": null, "setup": null}, "slab": {"workers": null, "nodes": null, "ranks": null, "threads": null, "walltime": null, "timeout": null, "account": null, "queue": null, "memory": null, "directives": null, "setup": null}, "search": {"workers": null, "nodes": null, "ranks": null, "threads": null, "walltime": null, "timeout": null, "account": null, "queue": null, "memory": null, "directives": null, "setup": null}}, "budget": {"calculations": null, "core_hours": null, "hours": null}}','{"simulator.code":"gpaw","simulator.fmax":0.05,"simulator.scf_tolerance":0.0001,"simulator.kpoint_spacing":0.25,"simulator.spin":"auto","simulator.dipole":true,"simulator.gas_vacuum":6.0,"simulator.parameters.mode.name":"pw","simulator.parameters.mode.ecut":450,"simulator.parameters.xc":"PBE","simulator.parameters.occupations.name":"methfessel-paxton","simulator.parameters.occupations.order":0,"simulator.parameters.occupations.width":0.1,"simulator.parameters.poissonsolver.dipolelayer":"xy","simulator.parameters.convergence.density":0.0001,"simulator.parameters.convergence.eigenstates":4e-08,"simulator.gas_parameters.mode.name":"pw","simulator.gas_parameters.mode.ecut":450,"simulator.gas_parameters.xc":"PBE","simulator.gas_parameters.occupations.name":"fermi-dirac","simulator.gas_parameters.occupations.width":0.01,"simulator.gas_parameters.convergence.density":0.0001,"simulator.gas_parameters.convergence.eigenstates":4e-08,"simulator.bulk_parameters.mode.name":"pw","simulator.bulk_parameters.mode.ecut":450,"simulator.bulk_parameters.mode.dedecut":"estimate","simulator.bulk_parameters.xc":"PBE","simulator.bulk_parameters.occupations.name":"methfessel-paxton","simulator.bulk_parameters.occupations.order":0,"simulator.bulk_parameters.occupations.width":0.1,"simulator.bulk_parameters.convergence.density":0.0001,"simulator.bulk_parameters.convergence.eigenstates":4e-08}',0.0,'waiting for results from outside');
CREATE TABLE slabs (id INTEGER PRIMARY KEY, atoms TEXT NOT NULL);
INSERT INTO "slabs" VALUES(0,'{"cell":[[2.9486352775479028,-3.882464291459059e-17,0.0],[-3.882464291459059e-17,2.9486352775479028,0.0],[0.0,0.0,17.085]],"pbc":[true,true,false],"constraints":[{"name":"FixAtoms","kwargs":{"indices":[0,1]}}],"numbers":[8,28,28,8],"positions":[[0.0,0.0,5.0],[1.4743176387739514,1.4743176387739514,5.0],[0.0,0.0,7.084999999999999],[1.4743176387739514,1.4743176387739514,7.084999999999999]],"tags":[0,0,1,1]}');
INSERT INTO "slabs" VALUES(1,'{"cell":[[2.9486352775479028,5.397156219765092e-17,0.0],[-1.4743176387739514,2.553593056851463,0.0],[0.0,0.0,18.61132593378111]],"pbc":[true,true,false],"constraints":[{"name":"FixAtoms","kwargs":{"indices":[0,1]}}],"numbers":[8,28,8,28],"positions":[[0.0,0.0,5.0],[1.4743176387739514,0.8511976856171543,6.203775311260369],[0.0,1.7023953712343087,7.407550622520739],[0.0,0.0,8.611325933781108]],"tags":[0,0,0,1]}');
INSERT INTO "slabs" VALUES(2,'{"cell":[[2.9486352775479028,5.397156219765092e-17,0.0],[-1.4743176387739514,2.553593056851463,0.0],[0.0,0.0,18.61132593378111]],"pbc":[true,true,false],"constraints":[{"name":"FixAtoms","kwargs":{"indices":[0,1]}}],"numbers":[28,8,28,8],"positions":[[0.0,-5.705074026486473e-17,5.0],[1.4743176387739514,0.8511976856171543,6.203775311260369],[0.0,1.7023953712343085,7.407550622520739],[0.0,0.0,8.611325933781108]],"tags":[0,0,0,1]}');
CREATE TABLE vetoes (row INTEGER NOT NULL, reason TEXT NOT NULL, PRIMARY KEY (row, reason)) WITHOUT ROWID;
COMMIT;
PRAGMA user_version = 2;
