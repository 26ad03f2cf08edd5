"""Parser for the text log of GPAW's legacy and new calculators.

The log has one block for each SCF cycle. The optimizer is ASE's and leaves no trace in it, so the
convergence of a relaxation is determined from its forces, as for a trajectory.
"""

import ast
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from catsieve.simulators.outputs.ase_frames import evaluate_frames, have_same_settings
from catsieve.simulators.outputs.frame_sequences import (
    POSITION_TOLERANCE_ANGSTROM,
    Segment,
    get_results,
    split_into_runs,
)
from catsieve.simulators.outputs.parsed_output import ParsedOutput, RunFailure, make_parsed_output
from catsieve.simulators.outputs.text import parse_numbers, search_group, search_number

GPAW_BANNER_PATTERN = re.compile(r"\|__ \|  _\|___\|_____\| +(?:- )?(\S*)|\|__\|\|  \| \|\|/\\\| - (\S*)")
_SCF_END_PATTERN = re.compile(r"(?im)^Converged (?:after|in) \d+ (?:iterations|steps).*\n")
_GEOMETRY_PATTERN = re.compile(r"(?m)^(?:Positions:|Atoms  #.*\n.*\n.*)\n((?:[ |]*\d+[ |]+[A-Z].*\n)+)")
_PARAMETERS_PATTERN = re.compile(r"(?im)^(?:Reading )?Input parameters:\n((?:  .*\n)*)")
_NEXT_CYCLE_PATTERN = re.compile(r"(?im)^(?:Positions:|Atoms  #|Input parameters:|\|?iter: )")
_FOOTER_PATTERN = re.compile(r"(?im)^Timing:")
_DECIMAL_PATTERN = re.compile(r"[-+]?\d+\.\d+(?:e[-+]?\d+)?|\bnan\b")


def read_gpaw_log(path: Path, text: str, max_force: float) -> list[ParsedOutput]:
    """Return one run for each relaxation or single point in `text`, in the order of the log.

    `max_force` is the convergence threshold in eV/Å. Raises EOFError if there is no geometry.
    """
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # colors, on a terminal
    text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    frames, last_failure = _parse_frames(text)
    if not frames and _FOOTER_PATTERN.search(text):
        failure = RunFailure("unsuitable", "it holds no self-consistent calculation")
        return [make_parsed_output(path, failure, code="gpaw")]
    if not frames:
        raise EOFError
    version = "".join(GPAW_BANNER_PATTERN.findall(text)[-1])
    runs = []
    for segment in split_into_runs(frames, have_same_settings):
        run = _evaluate_segment(path, frames, segment, last_failure, max_force)
        runs.append(replace(run, version=version))
    return runs


def _evaluate_segment(
    path: Path, frames: list[Atoms], segment: Segment, last_failure: RunFailure | None, max_force: float
) -> ParsedOutput:
    steps = frames[segment.first : segment.last + 1]
    end = steps[-1]
    failure = segment.failure or (last_failure if segment.last == len(frames) - 1 else None)
    fixed_mask = _find_fixed_atoms(steps)
    for frame in (steps[0], end):
        frame.set_constraint(FixAtoms(mask=fixed_mask) if fixed_mask.any() else None)
    is_single_point = len(steps) == 1
    run = evaluate_frames(path, steps, failure, max_force=np.inf if is_single_point else max_force)
    if is_single_point and run.cause == "unknown":  # its SCF converged, as in a single point of VASP or pw.x
        run = replace(
            run,
            converged=True,
            cause=None,
            reason=None,
            total_energy=run.unchecked_energy,
            unchecked_energy=None,
        )
    step_count = sum("energy" in get_results(frame) for frame in steps)
    return replace(run, steps=step_count, entry_index=segment.last)


def _find_fixed_atoms(steps: list[Atoms]) -> np.ndarray:
    """Return the mask of atoms that never moved, unless symmetry explains it. The log omits constraints."""
    positions = np.array([frame.positions for frame in steps])
    is_unmoved = (np.ptp(positions, axis=0) < POSITION_TOLERANCE_ANGSTROM).all(axis=1)
    forces = get_results(steps[0]).get("forces")
    if forces is None or is_unmoved.all() or np.abs(forces[is_unmoved]).max(initial=0) < 1e-3:
        return np.zeros(len(is_unmoved), bool)
    return is_unmoved


def _parse_frames(text: str) -> tuple[list[Atoms], RunFailure | None]:
    """Return one frame for each SCF cycle, and the failure if the last one has incomplete results."""
    frames: list[Atoms] = []
    keywords: dict[str, Any] = {}
    geometry = None
    has_density = True
    blocks = _SCF_END_PATTERN.split(text)
    for index, block in enumerate(blocks):
        is_last = index == len(blocks) - 1
        if is_last and not (_GEOMETRY_PATTERN.search(block) or "iter: " in block):
            has_forces = [("forces" in get_results(frame)) for frame in frames[-2:]]
            is_truncated = frames and ("energy" not in get_results(frames[-1]) or has_forces == [True, False])
            return frames, _classify_unfinished(block) if is_truncated and not _FOOTER_PATTERN.search(
                block
            ) else None
        if banners := list(GPAW_BANNER_PATTERN.finditer(block)):  # another calculator begins
            block = block[banners[-1].end() :]
            keywords = {}
            # The legacy `fixed_density` positions the atoms, and initializes no density.
            has_density = "Initializing position-dependent" not in block
            has_density |= "Density initialized" in block or "Reading from" in block
        keywords = _update_keywords(keywords, block)
        if not has_density or "Fixing the initial density" in block:
            keywords["fixdensity"] = True
        geometry = _parse_geometry(block, geometry)
        if geometry is None:
            continue
        frame = geometry.copy()
        frame.calc = SinglePointCalculator(frame)
        frame.calc.name = "gpaw"
        frame.calc.parameters = keywords
        frames.append(frame)
        if is_last:
            return frames, _classify_unfinished(block)
        results_text = _NEXT_CYCLE_PATTERN.split(blocks[index + 1], maxsplit=1)[0]
        frame.calc.results = _parse_results(results_text, len(frame))
    return frames, None


def _classify_unfinished(block: str) -> RunFailure:
    iterations = [int(number) for number in re.findall(r"iter: *(\d+)", block)]
    max_iterations = (
        search_number(r"(?i)maximum number of (?:scf \[iter\]ations|iterations): *(\d+)", block) or np.inf
    )
    if "Did not converge" in block or max(iterations, default=0) >= max_iterations:
        return RunFailure("electronic", "electronic convergence was not reached in its last SCF cycle")
    if _FOOTER_PATTERN.search(block):  # the calculator was closed, which a kill does not allow
        return RunFailure("error", "GPAW ended before its last SCF cycle converged")
    return RunFailure("killed", "it is unfinished: killed, or still running")


def _parse_geometry(block: str, previous: Atoms | None) -> Atoms | None:
    """Return the last geometry in `block`, with whatever it omits taken from `previous`."""
    listings = list(_GEOMETRY_PATTERN.finditer(block))
    if not listings:
        return previous
    lines = listings[-1][1].split("\n")[:-1]
    symbols = [re.findall(r"[A-Z][a-z]?", line)[0] for line in lines]
    rows = np.array([_parse_decimals(line) for line in lines])
    axes = re.findall(r"(?m)^(?: +\d\. axis:|\|) +(yes|no) (.*)\n", block)[-3:]
    if len(axes) == 3:
        cell = np.array([_parse_decimals(vector)[:3] for _, vector in axes])
        pbc = [periodic == "yes" for periodic, _ in axes]
    elif previous is not None and len(previous) == len(symbols):
        cell = previous.cell.array
        pbc = previous.pbc.tolist()
    else:
        return previous
    moments = rows[:, -1] if rows.shape[1] > 3 else None
    return Atoms(symbols, rows[:, :3], cell=cell, pbc=pbc, magmoms=moments)


def _parse_results(text: str, atom_count: int) -> dict[str, Any]:
    total_moment = _parse_decimals(search_group(r"(?im)^Total magnetic moment:(.*)\n", text) or "")
    local_moments = _parse_table("Local magnetic moments", text, atom_count)
    results = {
        "energy": search_number(r"(?im)^ *(?:Extrapolated|Zero Kelvin): +(\S+)\n", text),
        "forces": _parse_table("Forces(?: in eV/Ang:|:|  #)", text, atom_count),
        "stress": _parse_table("Stress tensor(?::|  #)", text, 3),
        "magmom": float(np.linalg.norm(total_moment)) if total_moment else None,
        "magmoms": None if local_moments is None else local_moments[:, -1],
    }
    return {name: result for name, result in results.items() if result is not None}


def _parse_table(title_pattern: str, text: str, row_count: int) -> np.ndarray | None:
    """Return the decimals on the `row_count` lines below a title, or None if the table is incomplete."""
    heading = r"(?:\| +x \|.*\n\|-.*\n)?"
    table = search_group(
        rf"(?im)^{title_pattern}(?! +\d+\.\d).*\n{heading}((?:.*\S.*\n){{{row_count}}})", text
    )
    rows = [_parse_decimals(line) for line in (table or "").split("\n")[:-1]]
    return np.array(rows) if rows and rows[0] and len(set(map(len, rows))) == 1 else None


def _parse_decimals(text: str) -> list[float]:
    """Return the decimal numbers in `text`. Integers are indices, and are skipped."""
    return [float(number) for number in _DECIMAL_PATTERN.findall(text)]


def _update_keywords(previous: dict[str, Any], block: str) -> dict[str, Any]:
    """Return the calculator's keywords after `block`, as ASE would record them."""
    keywords = dict(previous)
    listings = _PARAMETERS_PATTERN.findall(block)
    for listing in listings:
        for name, value_text in re.findall(r"(?ms)^  (\w+)(?:=|: )(.*?),?\n(?=  \w|\Z)", listing):
            keywords[name] = _parse_value(value_text)
    mode = keywords.get("mode")
    if isinstance(mode, dict) and "name" not in mode:
        keywords["mode"] = mode | {"name": (search_group(r"(?m)^  mode=([A-Z]+)", block) or "pw").lower()}
    if not listings and not previous:
        keywords = _parse_summary(block)

    # What GPAW derives from the keywords and the atoms.
    if spin := search_group(r"(?im)^(Spin-paired|Spin-polarized|Spin-components: [124])", block):
        keywords["spinpol"] = spin.lower() not in ("spin-paired", "spin-components: 1")
    mesh = re.search(r"k-points?: (\d+ x \d+ x \d+) Monkhorst-Pack grid(.*)", block)
    mesh = mesh or re.search(r"(?i)Monkhorst-Pack size:(.*)\n.*shift:(.*)", block)
    if mesh:
        size = [int(count) for count in parse_numbers(mesh[1])]
        keywords["kpts"] = {"size": size, "gamma": any(parse_numbers(mesh[2]))}
    elif "1 k-point (Gamma)" in block:
        keywords["kpts"] = [1, 1, 1]
    return keywords


def _parse_summary(block: str) -> dict[str, Any]:
    """Infer the keywords from the summary of an old version, which lists none. The setups stay unknown."""
    cutoff = search_number(r"(?i)Cutoff energy: *(\S+)", block)
    return {
        "xc": search_group(r"Using the (\S+) Exchange-Correlation", block),
        "mode": {"name": "pw", "ecut": cutoff} if cutoff else "lcao" if "functions: LCAO" in block else "fd",
        "charge": search_number(r"Total Charge: *(\S+)", block) or 0.0,
        "occupations": {"name": "fermi-dirac", "width": search_number(r"Fermi Temperature: *(\S+)", block)},
        "setups": {"default": None},
    }


def _parse_value(value_text: str) -> Any:
    """Parse a keyword's value: a Python expression, or in a legacy log, a string without quotes."""
    try:
        return _convert_node(ast.parse(value_text.strip(), mode="eval").body)
    except SyntaxError, ValueError, TypeError:
        if value_text.startswith("{"):
            items = (item.partition(": ") for item in re.split(r",\n +", value_text[1:-1]))
            return {name: _parse_value(item) for name, _, item in items}
        if re.fullmatch(r"\[[-\d. ]*\]", value_text):
            return parse_numbers(value_text)
        return re.sub(r" at 0x\w+", "", value_text)  # an object's address differs between equal runs


def _convert_node(node: ast.expr) -> Any:
    """Convert a parsed expression without evaluating it. A class's keyword arguments become a dict."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Name(id="array"), args=[items]):
            return _convert_node(items)
        case ast.Call(args=[], keywords=arguments):
            return {argument.arg: _convert_node(argument.value) for argument in arguments}
        case ast.Dict(keys=keys, values=items):
            return {
                str(key and _convert_node(key)): _convert_node(item)
                for key, item in zip(keys, items, strict=True)
            }
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_convert_node(item) for item in items]
    return ast.literal_eval(node)
