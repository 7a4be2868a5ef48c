"""Turn a checkpoint into a folder that from_pretrained opens."""

import argparse
from pathlib import Path

from meshwright.cli import pretrained
from meshwright.cli.claim import claim
from meshwright.cli.launch import say
from meshwright.cli.run_folder import RunFolder
from meshwright.errors import CheckpointError, MeshwrightError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        metavar="CHECKPOINT",
        help="a checkpoint's folder, or a training run's for its newest checkpoint",
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder for the model")


def execute(args: argparse.Namespace) -> int:
    out = RunFolder(args.out)
    _require_free(out)
    source, run = _locate(args.checkpoint)
    from meshwright.checkpoint.huggingface.export import export_checkpoint

    with claim(out):
        _require_free(out)
        try:
            export_checkpoint(source, args.out)
            if run is not None:
                _add_tokenizer(run, args.out)
        except OSError as error:
            raise MeshwrightError(f"cannot export {source}: {error}") from error
        except CheckpointError as error:
            steps = (
                [s for s in run.saved_steps() if run.checkpoint(s).samefile(source)] if run else []
            )
            advice = run.advice_on(steps[0], "export that one") if run and steps else ""
            raise CheckpointError(f"{error}{advice}") from error
    say(f"wrote {source} to {args.out}")
    return 0


def _require_free(out: RunFolder) -> None:
    if not out.is_unused() or out.holds_a_run():
        raise MeshwrightError(f"{out.path} already exists; choose another OUT")


def _locate(path: Path) -> tuple[Path, RunFolder | None]:
    """The checkpoint, and the run of `meshwright train` that it belongs to, if any."""
    if not path.is_dir():
        raise MeshwrightError(f"there is no folder {path}")
    run = RunFolder(path)
    if steps := run.saved_steps():
        return run.checkpoint(steps[-1]), run
    if run.holds_a_run():
        raise MeshwrightError(f"the run in {path} has no checkpoint; --save-every makes them")
    run = RunFolder(path.resolve().parent.parent)
    return path, run if run.holds_a_run() else None


def _add_tokenizer(run: RunFolder, folder: Path) -> None:
    try:
        pretrained.require_extra("transformers")
        record = run.read_record()
        pretrained.save_companions(pretrained.open_model(record.model, record.commit), folder)
    except MeshwrightError as error:
        say(f"the tokenizer is left out: {error}")
