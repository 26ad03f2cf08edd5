import csv
import io
import json

import numpy as np
import pandas as pd

from catsieve.cli.printing import print_object, print_rows

ROWS = pd.DataFrame(
    {
        "name": ["=1+1", "[red]a[/b] :smile:", "\x1b[2Jé,"],
        "energy": [-1.5, np.nan, np.inf],
        "order": pd.array([1, None, 3], dtype="Int64"),
    }
)


def test_json_uses_null_for_missing_and_infinite_values(capsys):
    print_rows(ROWS, "json")
    first, second, third = json.loads(capsys.readouterr().out)
    assert first == {"name": "=1+1", "energy": -1.5, "order": 1}
    assert second["energy"] is second["order"] is third["energy"] is None


def test_csv_escapes_formulas_but_not_negative_numbers(capsys):
    print_rows(ROWS, "csv")
    rows = list(csv.reader(io.StringIO(capsys.readouterr().out)))
    assert rows[1] == ["'=1+1", "-1.5", "1"]
    assert rows[2][1:] == ["", ""]


def test_table_does_not_interpret_markup_or_control_characters(capsys):
    print_rows(ROWS, "table")
    out = capsys.readouterr().out
    assert "[red]a[/b] :smile:" in out
    assert "\\x1b[2Jé," in out
    assert "-1.500" in out


def test_empty_frame_prints_empty_array_or_header(capsys):
    print_rows(ROWS.iloc[:0], "json")
    assert json.loads(capsys.readouterr().out) == []
    print_rows(ROWS.iloc[:0], "table")
    assert "energy" in capsys.readouterr().out


def test_nested_object_flattens_to_one_csv_row(capsys):
    print_object({"candidates": 3, "states": {"done": 1}, "stop_reason": None}, "csv")
    assert capsys.readouterr().out == "candidates,states.done,stop_reason\n3,1,\n"


def test_line_break_stays_inside_its_csv_cell(capsys):
    print_rows(pd.DataFrame({"name": ["a\r=1+1", "b\nc"]}), "csv")
    rows = csv.reader(io.StringIO(capsys.readouterr().out, newline=""))
    assert len(list(rows)) == 3


def test_files_are_printed_last_and_verbatim(capsys):
    incar = "ENCUT = 400\n\n  ISPIN\t= 2 [x]\n"
    script = "#!/bin/bash\nsrun \\\n  vasp_std"
    jobs = [{"files": {"job.sh": script}}]
    print_object({"simulator": {"files": {"INCAR": incar}, "code": "vasp"}, "cluster": jobs}, "table")
    assert capsys.readouterr().out == (
        f"simulator.code  vasp\n\n==> simulator: INCAR <==\n{incar}\n==> cluster: 1: job.sh <==\n{script}\n"
    )
