"""The commands for models: train, predict and evaluate without a campaign, and those for its potential."""

from pathlib import Path
from typing import Annotated

import typer

import catsieve
from catsieve.cli.options import ConfigArgument, ForceOption, FormatOption, OutputFormat
from catsieve.cli.printing import print_log_notes, print_note, print_object, print_rows

app = typer.Typer()

StructuresArgument = Annotated[
    Path,
    typer.Argument(help="Named, tagged frames in any file that ASE reads, or a table of name and smiles."),
]
LabelsOption = Annotated[Path, typer.Option(metavar="CSV", help="A table of name and adsorption_energy.")]
ModelOption = Annotated[
    str,
    typer.Option(
        help="gp-mpnn (the default), ensemble, lcg-mpnn or gp-hybrid; with --potential, gp-potential;"
        " for SMILES, gp-smiles (the default), mol2vec-pls, mol2vec-lda or mol2vec-ols.",
    ),
]
PotentialOption = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="Pre-relax with this potential: tensornet, a model directory, or an ASE calculator.",
    ),
]
VariantOption = Annotated[
    str | None, typer.Option(help="A published variant of lcg-mpnn, such as three-shells.")
]
MembersOption = Annotated[int | None, typer.Option(help="The number of networks.")]
EpochsOption = Annotated[float | None, typer.Option(help="Default: depends on the number of labels.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1)]


@app.command("train", epilog="Example: campaign train pool.extxyz --labels labels.csv --out model")
def train_model(
    structures: StructuresArgument,
    labels: LabelsOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory to save the model in.")
    ],
    model: ModelOption = "auto",
    potential: PotentialOption = None,
    variant: VariantOption = None,
    members: MembersOption = None,
    epochs: EpochsOption = None,
    device: DeviceOption = "auto",
    seed: SeedOption = 0,
) -> None:
    """Fit a model on the structures that the table names."""
    settings = {"model": model, "variant": variant, "members": members, "epochs": epochs, "device": device}
    with print_log_notes():
        surrogate = catsieve.Model.train(
            structures, labels, output_directory, seed, potential, **settings
        ).surrogate
    label_count = len(surrogate.labels.energies)
    print_note(f"Saved {surrogate.config.model}, fitted on {label_count} labels, in {output_directory}")


@app.command("predict", epilog="Example: campaign predict model adsorbates.csv --format csv")
def predict_energies(
    model_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A trained model's directory, or a campaign's.")
    ],
    structures: StructuresArgument,
    potential: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The model's potential, if it has moved since training."),
    ] = None,
    device: DeviceOption = "auto",
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Predict adsorption energies and their sigmas, in eV on the labels' reference."""
    print_rows(catsieve.Model.load(model_directory, device, potential).predict(structures), output_format)


@app.command(
    "evaluate", epilog="Example: campaign evaluate pool.extxyz --labels labels.csv --size 50 --size 200"
)
def evaluate_model(
    structures: StructuresArgument,
    labels: LabelsOption,
    split: Annotated[
        str | None,
        typer.Option(
            help="given, random, group, leave-dopant-out, leave-facet-out, or a column that marks test rows."
        ),
    ] = None,
    folds: Annotated[int, typer.Option(min=2, help="The number of folds, unless the table gives them.")] = 5,
    fold: Annotated[str | None, typer.Option(help="Test on this fold only.")] = None,
    size: Annotated[
        list[int] | None, typer.Option(help="The number of training labels; repeat for a learning curve.")
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="A column to group the errors by, such as facet.")
    ] = None,
    each: Annotated[bool, typer.Option("--each", help="Print every prediction instead.")] = False,
    model: ModelOption = "auto",
    potential: PotentialOption = None,
    variant: VariantOption = None,
    members: MembersOption = None,
    epochs: EpochsOption = None,
    device: DeviceOption = "auto",
    seed: SeedOption = 0,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Measure a model's errors and calibration on held-out labels."""
    settings = {"model": model, "variant": variant, "members": members, "epochs": epochs, "device": device}
    with print_log_notes():
        rows = catsieve.evaluate(
            structures, labels, split, folds, fold, size or (), by or (), each, seed, potential, **settings
        )
    print_rows(rows, output_format)


@app.command("fine-tune", epilog="Example: campaign fine-tune config.toml")
def fine_tune_potential(
    config_path: ConfigArgument, output_format: FormatOption = OutputFormat.table
) -> None:
    """Fine-tune the campaign's potential on its DFT forces now. A running campaign does this by itself."""
    outcome = catsieve.Campaign(config_path).fine_tune()
    print_object(outcome, output_format)
    verdict = "is adopted" if outcome["is_adopted"] else "is not adopted"
    print_note(f"The new version {verdict}. The errors are of the forces on held-out runs, in eV/Å")


@app.command("save-potential", epilog="Example: campaign save-potential config.toml --out tuned")
def save_potential(
    config_path: ConfigArgument,
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The directory to write.")],
    force: ForceOption = False,
) -> None:
    """Save the fine-tuned potential, for potential.model and catsieve.load_calculator."""
    label = catsieve.Campaign(config_path).save_potential(output_directory, force)
    print_note(f"Saved {label} in {output_directory}")
