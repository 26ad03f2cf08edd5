"""Synthetic output of H on a two-atom Cu slab, with only the lines that the parsers read."""

import pytest

from catsieve.simulators.outputs import read_run

CELL = [(2.5, 0, 0), (0, 2.5, 0), (0, 0, 20)]


def get_positions(step):
    return [(0, 0, 5.0), (1.25, 1.25, 6.8), (0, 0, 7.5 + 0.1 * step)]


def format_rows(rows, template="{:13.6f}{:13.6f}{:13.6f}"):
    return "".join(template.format(*row) + "\n" for row in rows)


@pytest.fixture
def parse_text(tmp_path):
    """Return a function that writes `text` to `name` in `tmp_path`, and returns the parsed run."""

    def parse_text(text, name="output"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return read_run(path)

    return parse_text


@pytest.fixture(scope="session")
def make_outcar():
    """Return a function that builds an OUTCAR. `cycles` has the SCF iteration count of each ionic step."""

    def make_outcar(
        cycles=(5, 4), ending=" reached required accuracy", change=1e-6, has_forces=True, extra="", **tags
    ):
        tags = {"ENCUT": 400.0, "NELM": 6, "EDIFF": "0.1E-03", "NSW": 9, "IBRION": 2, "EDIFFG": -0.05} | tags
        lattice = "  direct lattice vectors\n" + format_rows(CELL)
        text = " vasp.5.4.4.18Apr17\n executed on Linux\n"
        text += " POTCAR: PAW_PBE Cu_pv 06Sep2000\n POTCAR: PAW_PBE H 2001\n"
        text += " Dimension of arrays:\n NKPTS = 3  k-points in BZ\n ions per type =  2  1\n"
        text += "".join(f"   {tag} = {value}  a remark\n" for tag, value in tags.items()) + extra + lattice
        text += " k-points in reciprocal lattice and weights\n 0 0 0 0.25\n 0.5 0 0 0.5\n 0.5 0.5 0 0.25\n"
        text += " position of ions in cartesian coordinates\n" + format_rows(get_positions(0))
        for step, iteration_count in enumerate(cycles):
            for iteration in range(iteration_count):
                text += f"----- Iteration {step + 1:4}({iteration + 1:4}) -----\n"
                text += f" total energy-change (2. order) :{-change:.7E}  ({change:.7E})\n"
                text += "  energy without entropy =  -1.0  energy(sigma->0) =  -1.0\n"
            text += "--- aborting loop because EDIFF is reached ---\n"
            if has_forces:
                text += lattice + " POSITION   TOTAL-FORCE (eV/Angst)\n -----\n"
                text += format_rows(get_positions(step), "{:13.5f}{:13.5f}{:13.5f}  0.0 0.0 0.02")
            text += "  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n  free  energy   TOTEN  = -12.0 eV\n"
            text += f"  energy  without entropy=  -11.0  energy(sigma->0) =  {-11.4 - step / 10:.8f}\n"
        return text if ending is None else f"{text}{ending}\n General timing and accounting informations\n"

    return make_outcar


@pytest.fixture(scope="session")
def make_vasprun():
    """Return a function that builds a vasprun.xml."""

    def format_varray(name, rows):
        return f'<varray name="{name}" >\n' + format_rows(rows, "<v> {} {} {} </v>") + "</varray>\n"

    def format_structure(step):
        scaled = [(x / 2.5, y / 2.5, z / 20) for x, y, z in get_positions(step)]
        return format_varray("basis", CELL) + format_varray("positions", scaled)

    def format_energies(*values):
        items = zip(("e_fr_energy", "e_wo_entrp", "e_0_energy"), values, strict=True)
        return "<energy>" + format_rows(items, '<i name="{}"> {} </i>') + "</energy>"

    def make_vasprun(step_count=2, iteration_count=3, force=0.02, nsw=9):
        tags = {"ENMAX": 400, "NELM": 6, "EDIFF": 1e-4, "NSW": nsw, "IBRION": 2, "EDIFFG": -0.05}
        text = '<modeling>\n<i name="version" type="string">5.4.4 </i>\n<parameters>\n'
        text += "".join(f'<i name="{tag}"> {value}</i>\n' for tag, value in tags.items()) + "</parameters>\n"
        for count, symbol in ((2, "Cu"), (1, "H")):
            text += f"<rc><c> {count}</c><c>{symbol}</c><c>1</c><c>1</c><c>PAW_PBE {symbol} 1</c></rc>\n"
        text += '<structure name="initialpos" >\n' + format_structure(0)
        text += format_varray("selective", ["FFF", "TTT", "TTT"]) + "</structure>\n"
        for step in range(step_count):
            text += "<calculation>\n"
            text += f"<scstep>{format_energies(-12.0, -11.0, -11.5)}</scstep>\n" * iteration_count
            text += f"<structure>\n{format_structure(step)}</structure>\n"
            text += format_varray("forces", [(0, 0, 3), (0, 0, 0), (0, 0, force)])
            # As VASP 5 writes it: with the dispersion energy, and with the last two names wrong.
            text += format_energies(-12.25, -11.75, -1.0) + "\n</calculation>\n"
        return text + "</modeling>\n"

    return make_vasprun


@pytest.fixture(scope="session")
def make_pw_output():
    """Return a function that builds the output of pw.x from the names of its sections."""

    def format_scf(energy, accuracy="0.00000001"):
        return (
            f" Self-consistent Calculation\n\n!    total energy  =  {energy} Ry\n"
            f" estimated scf accuracy < {accuracy} Ry\n smearing contrib. (-TS)   =  -0.06 Ry\n"
            " convergence has been achieved in 5 iterations\n Forces acting on atoms\n"
            + format_rows([(0, 0, 0.5), (0, 0, 0), (0, 0, 1e-4)], " atom 1 type 1   force = {} {} {}")
            + " Total force = 0.0001\n"
        )

    positions = "ATOMIC_POSITIONS (crystal)\nCu 0 0 0.25 0 0 0\nCu1 0.5 0.5 0.34\nH 0 0 0.4\n\n"
    sections = {
        "scf": format_scf(-2.0),
        "loose scf": format_scf(-2.0, "0.00300000"),
        "failed scf": " Self-consistent Calculation\n convergence NOT achieved after 9 iterations\n",
        "step": positions,
        "relaxed": f" bfgs converged in 2 scf cycles\nBegin final coordinates\n{positions}",
        "final scf": "CELL_PARAMETERS (angstrom)\n 3 0 0\n 0 3 0\n 0 0 20\n\n"
        + f"{positions} Final scf calculation at the relaxed structure.\n{format_scf(-3.0)}",
        "step limit": " The maximum number of steps has been reached.\n",
        "failed bfgs": " bfgs failed after 2 scf cycles and 1 bfgs steps, convergence not achieved\n",
        "timeout": " Self-consistent Calculation\n Maximum CPU time exceeded\n",
        "error": " Error in routine cdiaghg (1):\n S matrix not positive definite\n",
        "done": " JOB DONE.\n",
    }

    def make_pw_output(*section_names, smearing="Gaussian"):
        text = " Program PWSCF v.7.2 starts\n number of atoms/cell = 3\n kinetic-energy cutoff = 40.0 Ry\n"
        text += " scf convergence threshold = 1.0E-06\n force convergence thresh. = 1.0E-03\n nstep = 9\n"
        text += " Exchange-correlation= SLA PW PBX PBC\n celldm(1)= 1.889726\n"
        text += format_rows(CELL, " a(1) = ( {} {} {} )")
        for index, (label, position) in enumerate(zip(["Cu", "Cu1", "H"], get_positions(0), strict=True)):
            text += " {} {} tau( {}) = ( {} {} {} )\n".format(index, label, index, *position)
        text += f" number of k points= 1  {smearing} smearing, width (Ry)=  0.0200\n"
        return text + "".join(sections[name] for name in section_names)

    return make_pw_output
