"""Print the timing tables: DFT time per relaxation, the engine against other libraries, and every command.

python benchmarks/speed.py DATA [PART ...]
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from timing import commands, driver, large_inputs, models, relaxations

# Each part takes the data directory, runs in an empty working directory, and yields named tuples.
PARTS = large_inputs.PARTS | models.PARTS | commands.PARTS | driver.PARTS | relaxations.PARTS


def print_row(cells) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    data_directory = Path(sys.argv[1]).resolve()
    part_names = sys.argv[2:] or list(PARTS)
    if unknown_names := set(part_names) - set(PARTS):
        sys.exit(f"unknown part {', '.join(unknown_names)}: the parts are {', '.join(PARTS)}")
    columns = None
    for name in part_names:
        with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(scratch_directory):
            for row in PARTS[name](data_directory):
                if row._fields != columns:
                    columns = row._fields
                    print()
                    print_row(column.replace("_", " ").capitalize() for column in columns)
                    print_row(["---"] * len(columns))
                print_row(row)


if __name__ == "__main__":
    main()
