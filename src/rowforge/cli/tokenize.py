"""`rowforge tokenize`."""

from pathlib import Path
from typing import Annotated

import typer

from rowforge.cli.extras import progress_bar, require_extra
from rowforge.cli.output import Json, messages, print_json, working
from rowforge.core.errors import BadInput

RANDOM = "These tokens come from random weights. They mean nothing to any trained model."


def tokenize(
    meshes: Annotated[list[Path], typer.Argument(metavar="MESH...", help="OBJ, PLY, STL, GLB, OFF, XYZ or NPY files.")],
    weights: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The tokenizer's weights, as safetensors.")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Try it without weights. The tokens mean nothing.")
    ] = False,
    preset: Annotated[str, typer.Option(help="The tokenizer's size: dump or small.")] = "dump",
    batch: Annotated[int, typer.Option(min=1, help="Shapes a call.")] = 4,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of the sampled points, and random weights.")] = 0,
    json: Json = False,
) -> None:
    """Turn meshes or point clouds into 512 tokens each."""
    if weights and random_weights:
        raise BadInput("pass --weights or --random-weights, not both.")
    if not weights and not random_weights:
        raise BadInput("rowforge ships no weights. Pass --weights FILE.safetensors, or --random-weights for a trial.")
    require_extra("trimesh", "meshes")
    from rowforge.tools.tokenize import run

    with working(), progress_bar() as progress:
        tokens, notes = run.tokenize(meshes, run.Options(weights, preset, batch, seed), progress)
    notes += [RANDOM] * random_weights
    # Random tokens go by another name in every record, so that no program reads them as real ones by accident.
    name = "random_tokens" if random_weights else "tokens"
    shapes = list(zip(map(str, meshes), tokens.tolist(), strict=True))
    if json:
        records = [{"path": path, name: ids} for path, ids in shapes]
        source = None if random_weights else str(weights)
        print_json(
            {"weights": source, "random_weights": random_weights, "seed": seed, "shapes": records, "notes": notes}
        )
        return
    for path, ids in shapes:
        print(path, name, " ".join(map(str, ids)), sep="\t")
    for note in notes:
        messages.print(f"note: {note}", soft_wrap=True)
