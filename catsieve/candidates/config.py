"""The [candidates] section of the config, and the parsers of its values. It imports only pydantic."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from catsieve.candidates.search_config import SearchConfig
from catsieve.core.config import ConfigPath, Section

# Listed here so that reading a config does not import ASE.
_ELEMENT_SYMBOLS = """H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge
As Se Br Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm
Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm"""
_OUTPUT_NAME_PATTERN = re.compile(r"CONTCAR|OUTCAR|vasprun|\.(pwo|out|traj|extxyz|db)(\.(gz|bz2|xz))?$")


def _parse_element(text: str) -> str:
    symbol = text.strip().capitalize()
    if symbol not in _ELEMENT_SYMBOLS.split():
        raise ValueError(f'{text!r} is not an element; give one symbol to a string, as in ["Ni", "Cu"]')
    return symbol


def _parse_miller_index(value: Any) -> tuple[int, ...]:
    """Parse a list of integers, or text such as "1-10" or "(1 -1 0)", and divide by the common factor."""
    indices = value
    if isinstance(value, str):
        text = value.strip("()[]{} ").replace("−", "-")
        words = re.split(r"[\s,]+", text) if re.search(r"[\s,]", text) else re.findall(r"-?.", text)
        indices = [int(word) if re.fullmatch(r"-?\d+", word) else word for word in words]
    are_integers = isinstance(indices, list | tuple) and all(type(index) is int for index in indices)
    if not are_integers or len(indices) not in (3, 4) or not any(indices):
        raise ValueError(f'{value!r} is not a Miller index; write [[1, 1, 1], [1, 0, 0]] or ["111", "100"]')
    if len(indices) == 4 and sum(indices[:3]) != 0:
        raise ValueError(f"{value!r} is not a Miller-Bravais index; the third must be minus the first two")
    return tuple(index // math.gcd(*indices) for index in indices)


def ensure_list(value: Any) -> Any:
    """Return `value` if it is a list or tuple, and otherwise `[value]`."""
    return value if isinstance(value, list | tuple) else [value]


def _parse_facets(value: Any) -> Any:
    """Return a list of facets. A flat list of indices, such as [1, 1, 1], is one facet."""
    values = ensure_list(value)
    return [values] if values and all(type(index) is int and abs(index) < 100 for index in values) else values


def _parse_molecules(value: Any) -> Any:
    """Return a path or a list of SMILES. Text with a file suffix is a path, as no valid SMILES has a dot."""
    values = ensure_list(value)
    if not values:
        raise ValueError('the list is empty; give SMILES such as ["CCO"], or a .smi file')
    if len(values) == 1 and re.search(r"(?i)\.(smi|smiles|txt|csv|tsv)$", str(values[0]).strip()):
        return Path(str(values[0]).strip())
    return value if isinstance(value, Path) else values


Element = Annotated[str, AfterValidator(_parse_element)]
Miller = Annotated[tuple[int, ...], BeforeValidator(_parse_miller_index)]
Molecules = Annotated[
    Annotated[tuple[str, ...], Tag("list")] | Annotated[ConfigPath, Tag("file")],
    Discriminator(lambda value: "file" if isinstance(value, Path) else "list"),
    BeforeValidator(_parse_molecules),
]
Facets = Annotated[tuple[Miller, ...], BeforeValidator(_parse_facets)]
Count = Annotated[int, Field(ge=1, le=50)]


class StructuresConfig(Section):
    """The keys of every source that reads the user's structures."""

    source: str
    calculated_moments: bool = Field(
        True, description="Start from a structure's calculated magnetic moments, where it has them"
    )


class FramesConfig(StructuresConfig):
    """The keys of the sources that supply complete frames."""

    surface_tolerance: float = Field(
        1.0,
        ge=0,
        le=2,
        description="Frames whose free slab atoms are this close, in Å, share one clean slab; 0 for identical"
        " slabs only",
    )


class SurfacesConfig(StructuresConfig):
    """Undoped and doped slabs. Lengths are in Å."""

    bulk: ConfigPath | None = Field(None, description="A crystal, in any format that ASE reads")
    slabs: Annotated[tuple[ConfigPath, ...], BeforeValidator(ensure_list)] = Field(
        (), description="Your own slabs, instead of `bulk`"
    )
    miller: Facets = Field((), description="The facets")
    max_index: int | None = Field(None, ge=1, le=9, description="Every facet up to this index")
    host: Element | None = Field(None, description="The element to replace; default: the only element")
    dopants: Annotated[tuple[Element, ...], BeforeValidator(ensure_list)] = Field(
        (), description="Each replaces one atom at a time; the undoped surface is always included"
    )
    subsurface: bool = Field(False, description="Dope the second layer of host atoms too")
    relax_bulk: bool = Field(
        False, description="Relax the crystal first, with the campaign's settings; default: true for DFT"
    )
    polar: Literal["auto", "include", "exclude"] = Field(
        "auto", description='Polar terminations; "auto" keeps them only on a facet that has no other'
    )
    keep_intact: bool = Field(
        True, description="Keep polyatomic ions, molecules and the sheets of a layered crystal intact"
    )
    thickness: float | None = Field(
        None, gt=0, le=100, description="Minimum, rounded up to whole repeats; default 8"
    )
    layers: Count | None = Field(None, description="Atomic layers, instead of `thickness`")
    fixed_layers: int | None = Field(None, ge=0, description="From the bottom; default: the lower half")
    vacuum: float | None = Field(None, ge=5, le=100, description="Total gap between slabs; default 15")
    image_distance: float | None = Field(None, ge=0, le=50, description="Minimum between images; default 7")
    repeat: tuple[Count, Count] | None = Field(None, description="The supercell, instead of `image_distance`")
    plane_tolerance: float = Field(0.001, gt=0, le=1, description="No cut separates atoms closer in height")
    slab_scheme: Literal[1, 2] = Field(2, description="1 builds the slabs of a campaign begun with 0.3.0")

    @property
    def has_calculated_bulk(self) -> bool:
        """Whether `bulk` has the name of a calculation's output, and so probably the user's relaxed cell."""
        return self.bulk is not None and bool(_OUTPUT_NAME_PATTERN.search(self.bulk.name))

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        if (self.bulk is None) == (not self.slabs):
            raise ValueError("give either candidates.bulk (a crystal) or candidates.slabs (your own slabs)")
        if self.bulk and not (self.miller or self.max_index):
            raise ValueError("name the facets with candidates.miller = [[1, 1, 1]] or candidates.max_index")
        for key in ("miller", "max_index", "relax_bulk", "thickness", "layers"):
            if self.slabs and getattr(self, key):
                raise ValueError(f"candidates.{key} applies to candidates.bulk, not to slabs; remove it")
        for key, alternative in (("thickness", "layers"), ("image_distance", "repeat")):
            if getattr(self, key) is not None and getattr(self, alternative) is not None:
                raise ValueError(f"give candidates.{key} or candidates.{alternative}, not both")
        return self


class DopedSitesConfig(SurfacesConfig):
    """Adsorbates on every distinct site of undoped and doped slabs. Lengths are in Å."""

    source: Literal["doped-sites"] = Field("doped-sites", description="The type of candidate source")
    adsorbates: Annotated[tuple[str, ...], BeforeValidator(ensure_list)] = Field(
        description='Names, or SMILES with * on the binding atom; "CO" is carbon monoxide'
    )
    site_tolerance: float = Field(0.25, ge=0, le=1, description="Starts that are closer are one candidate")

    @model_validator(mode="after")
    def _check_adsorbates(self) -> Self:
        if not self.adsorbates:
            raise ValueError('there are no candidates; name at least one in candidates.adsorbates = ["O"]')
        return self


class MinimaHoppingConfig(SurfacesConfig):
    """The geometries that a cheap search finds for each intermediate on each slab. Lengths are in Å."""

    source: Literal["minima-hopping"] = Field("minima-hopping", description="The type of candidate source")
    molecules: Molecules = Field(description='A list of SMILES, or a .smi file; "CO" is methanol')
    depth: int = Field(0, ge=0, le=20, description="How many bonds of each molecule may break")
    intermediates: Molecules | None = Field(None, description="Search only these species of the network")
    vacuum: float | None = Field(
        None, ge=5, le=100, description="Total gap between slabs; default 15, or more for a long molecule"
    )
    image_distance: float | None = Field(
        None,
        ge=0,
        le=50,
        description="Minimum between images; default: the longest molecule plus 3, and 7 or more",
    )
    search: SearchConfig = Field(default_factory=dict, validate_default=True, description="The cheap tier")  # type: ignore[assignment]


class FileConfig(FramesConfig):
    """A ready-made pool: one frame for each candidate."""

    source: Literal["file"] = Field("file", description="The type of candidate source")
    path: ConfigPath = Field(description="A structure file whose tags mark each frame's adsorbate")


class PluginConfig(FramesConfig):
    """Candidates from your own class or function."""

    source: str = Field(description='Its import path, such as "my_module:MySource"')
    options: dict[str, Any] = Field(default_factory=dict, description="Its keyword arguments")
    modules: ConfigPath = Field(
        Path(), validate_default=True, description="The directory of its module; default: that of the config"
    )


def _apply_default_source(value: Any) -> Any:
    if isinstance(value, dict) and "molecules" in value and "source" not in value:
        raise ValueError('molecules need a search; add source = "minima-hopping"')
    return {"source": "doped-sites"} | value if isinstance(value, dict) else value


def _get_source_tag(value: Any) -> str:
    source = value.get("source") if isinstance(value, dict) else getattr(value, "source", None)
    return "plug-in" if re.search("[:.]", str(source)) else "built-in"


_BuiltInConfig = Annotated[DopedSitesConfig | MinimaHoppingConfig | FileConfig, Field(discriminator="source")]
CandidatesConfig = Annotated[
    Annotated[_BuiltInConfig, Tag("built-in")] | Annotated[PluginConfig, Tag("plug-in")],
    Discriminator(_get_source_tag),
    BeforeValidator(_apply_default_source),
]
