"""The `[objective]` and `[acquisition]` config sections."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator
from pydantic_core import PydanticKnownError

from catsieve.acquisition.objectives import OBJECTIVE_CLASSES, create_objective
from catsieve.acquisition.objectives.base import DEFAULT_TOP_COUNT
from catsieve.core.config import Section


class ObjectiveConfig(Section):
    """What to find. `create_objective` gives the object that implements it."""

    goal: str = Field(
        "lowest",
        description="What to find. After minima hopping the default is `minima`: "
        + ", ".join(f'`"{goal}"`' for goal in OBJECTIVE_CLASSES),
    )
    rank: Literal["group", "candidate"] = Field(
        "group", description="Rank groups by their minimum energy, or rank candidates"
    )
    top: PositiveInt | None = Field(
        None,
        description=f"The number of winners: by default {DEFAULT_TOP_COUNT}, or for a `target` all that are"
        " in range",
    )
    range: tuple[float, float] | None = Field(None, description="`[low, high]` in eV, for a `target`")
    tolerance: float = Field(
        0.1,
        gt=0,
        allow_inf_nan=False,
        description="A calculated energy within this many eV of its group's minimum counts as that minimum",
    )
    quantity: Literal["energy", "shift"] = Field(
        "energy", description="A shift is a doped surface's value minus that of the same termination undoped"
    )
    descriptor: dict[str, float] | None = Field(
        None,
        min_length=1,
        description="A weight for each adsorbate, which multiplies its minimum energy on the surface",
    )
    corrections: dict[str, float] = Field(
        {}, description="eV added to an adsorbate's energy in the descriptor, such as its zero-point energy"
    )

    @property
    def derived_column(self) -> str | None:
        """The group column that is ranked in place of the energy: "descriptor", "shift" or None."""
        if self.descriptor:
            return "descriptor"
        return "shift" if self.quantity == "shift" else None

    @field_validator("goal", mode="before")
    @classmethod
    def _check_goal(cls, goal: Any) -> str:
        if not isinstance(goal, str) or goal not in OBJECTIVE_CLASSES:
            raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, OBJECTIVE_CLASSES))})
        return goal

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        create_objective(self).check_config()
        if self.rank == "candidate" and self.derived_column:
            raise ValueError('a descriptor or a shift compares group minima; set rank = "group"')
        unused = set(self.corrections) - set(self.descriptor or ())
        if not unused:
            return self
        name = min(unused)
        if not self.descriptor:
            raise ValueError(
                f"corrections names {name}, but corrections apply only to the terms of a descriptor, and "
                "there is none; remove corrections"
            )
        raise ValueError(
            f"corrections names {name}, but the descriptor uses only {', '.join(self.descriptor)}; "
            f"remove {name} from corrections, or correct its spelling"
        )


class AcquisitionConfig(Section):
    """How to select calculations, and when to stop."""

    function: Literal["auto", "log-ei", "ucb", "thompson", "greedy", "uncertainty", "random"] = Field(
        "auto", description="The acquisition function"
    )
    initial: int = Field(
        20, ge=2, description="The number of picks in the initial design. A potential guides them instead"
    )
    batch: PositiveInt = Field(
        20, description="The batch size of a replay or of `suggest`. Workers never wait for a batch"
    )
    confidence: float = Field(0.95, gt=0, lt=1, description="Sets the energy window and the stop rule")
    each: bool = Field(
        False,
        description="For `minima`: every group must reach the confidence, and not just their average. "
        "After minima hopping the default is true",
    )
    window: NonNegativeFloat | None = Field(
        None, description="A fixed energy window in eV instead. The campaign then runs until it is empty"
    )
    cheap_window: NonNegativeFloat = Field(
        1.0, description="The first round's window on a search's energy, in eV"
    )
    first_round: PositiveInt = Field(
        3, description="The maximum number of binding modes per group in the first round"
    )
    check_winners: NonNegativeInt = Field(
        3, description="How many of the best surfaces are relaxed again without their adsorbate"
    )
    siblings: bool = Field(
        True, description="Start each relaxation with the displacements of its site under another dopant"
    )
    stop_early: bool = Field(
        True,
        description="Stop a relaxation that is converging to a known minimum of its group, or far above the"
        " group's lowest energy",
    )
