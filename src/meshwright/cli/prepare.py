"""Checks everything that a run needs, and tokenizes its data, before any training starts."""

import argparse
import contextlib
import hashlib
import os
import socket
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from meshwright.checkpoint.huggingface.repository import Repository
from meshwright.cli import pretrained
from meshwright.cli.claim import Claim, claim
from meshwright.cli.launch import say
from meshwright.cli.recipe import Recipe
from meshwright.cli.run_folder import Record, RunFolder
from meshwright.cli.text import Piece, read_pieces
from meshwright.cli.tokens import write_tokens
from meshwright.errors import MeshwrightError


@contextlib.contextmanager
def prepared(args: argparse.Namespace) -> Iterator[Claim]:
    """Leave OUT with tokens and a record that fits the flags, and hold its lock."""
    folder = RunFolder(args.out)
    if not args.data.is_file():
        problem = "is not a regular file" if args.data.exists() else "does not exist"
        raise MeshwrightError(f"{args.data} {problem}; DATA is a text or JSON Lines file")
    _resumes(args, folder)  # Before the lock is put into a folder that is not ours,
    with claim(folder) as held:
        resuming = _resumes(args, folder)  # and again, since another run may have come between.
        try:
            record = _resume(args, folder) if resuming else _start(args, folder)
            folder.write_record(record)
        except OSError as error:
            raise MeshwrightError(f"cannot prepare {args.out}: {error}") from error
        yield held


def _resumes(args: argparse.Namespace, folder: RunFolder) -> bool:
    """Whether OUT's run goes on. If not, OUT must be free."""
    holds_a_run = folder.holds_a_run()
    if holds_a_run and (args.resume or _is_restart(folder)):
        return True
    if folder.is_unused():
        return False
    if args.resume:
        raise MeshwrightError(
            f"{args.out} already exists, and cannot be resumed: {folder.record} is missing. "
            + folder.way_out()
        )
    way_out = ", or add --resume to continue its run" if holds_a_run else ""
    raise MeshwrightError(f"{args.out} already exists; choose another --out{way_out}")


def _start(args: argparse.Namespace, folder: RunFolder) -> Record:
    folder.forget_record()
    repository = pretrained.open_model(args.model, args.revision)
    config = pretrained.load_config(repository)
    pretrained.require_weights(repository, config)
    recipe = Recipe.new(args, pretrained.row_length(config, args.seq_len))
    _check_evaluation(args, recipe)
    tokens = _tokenize(args.data, recipe, repository, config, folder.tokens)
    if not tokens:
        raise MeshwrightError(f"{args.data} is empty: it holds no text")
    held_out = recipe.held_out_rows(tokens)
    rows = tokens // recipe.seq_len - held_out
    if rows < recipe.batch_size:
        besides = f", besides {held_out * recipe.seq_len} held out" if held_out else ""
        raise MeshwrightError(
            f"{args.data} is too short: it has {tokens} tokens, and one batch of --batch-size "
            f"{recipe.batch_size} x --seq-len {recipe.seq_len} takes "
            f"{recipe.batch_size * recipe.seq_len}{besides}"
        )
    recipe = replace(recipe, steps=recipe.steps or rows // recipe.batch_size)
    return Record(
        recipe,
        args.model,
        _sha256(args.data),
        tokens,
        _launch(),
        tokens_sha256=_sha256(folder.tokens),
        revision=args.revision,
        commit=repository.commit,
    )


def _resume(args: argparse.Namespace, folder: RunFolder) -> Record:
    try:
        record = folder.read_record(say)
    except MeshwrightError as error:
        raise MeshwrightError(f"{error}. {folder.way_out()}") from error
    recipe = record.recipe.resumed(args)
    _check_evaluation(args, recipe)
    # A model's folder may have moved with the run.
    if Path(args.model).name != Path(record.model).name:
        raise MeshwrightError(f"{args.out} was started from {record.model}, not {args.model}")
    if _sha256(args.data) != record.data_sha256:
        raise MeshwrightError(f"{args.data} is not the data that {args.out} was started on")
    if args.revision not in (None, record.revision, record.commit) and record.commit:
        raise MeshwrightError(
            f"{args.out} was started from commit {record.commit}, "
            f"and cannot be resumed with --revision {args.revision}"
        )
    commit = None if os.path.isdir(args.model) else record.commit
    repository = pretrained.open_model(args.model, commit or args.revision)
    config = pretrained.load_config(repository)
    saved = max(folder.saved_steps(), default=0)
    if saved > recipe.steps:
        raise MeshwrightError(f"{args.out} is at step {saved}, past --steps {recipe.steps}")
    changed = recipe.steps != record.recipe.steps
    # Steps since an older checkpoint can be run again, but never for a model that has had fewer.
    repeats = saved and recipe.steps > record.recipe.steps
    if record.finished and changed and saved != record.recipe.steps and not repeats:
        # Adapters alone are no MODEL.
        way_out = "start again with --save-every" if recipe.lora else "name it as MODEL"
        raise MeshwrightError(
            f"{args.out} has finished, with no checkpoint of its last step; "
            f"to train further, {way_out} and choose another --out"
        )
    finished = record.finished and not changed
    record = replace(record, recipe=recipe, finished=finished, commit=repository.commit)
    return record if finished else _with_sound_tokens(args, folder, record, repository, config)


def _with_sound_tokens(
    args: argparse.Namespace, folder: RunFolder, record: Record, repository: Repository, config: Any
) -> Record:
    """Damaged tokens are made again from DATA. So are those of format 1, which has no checksum."""
    path, draft = folder.tokens, folder.tokens.with_suffix(".partial")
    found = _sha256(path) if path.is_file() else None
    if found and found == record.tokens_sha256:
        return record
    problem = f"{path} is {'damaged' if found else 'missing'}"
    try:
        count = _tokenize(args.data, record.recipe, repository, config, draft)
        made = _sha256(draft)
        if count != record.tokens or record.tokens_sha256 not in (None, made):
            raise MeshwrightError(f"the tokenizer of {args.model} now gives other tokens")
        if made != found:
            draft.replace(path)
            say(f"{problem}, so it was made again from {args.data}")
    except MeshwrightError as error:
        if record.tokens_sha256 or not found:
            raise MeshwrightError(f"{problem}, and cannot be made again: {error}") from error
        say(f"{path} is used as it is, since it cannot be checked: {error}")
        made = found
    finally:
        draft.unlink(missing_ok=True)
    return replace(record, tokens_sha256=made)


def _tokenize(data: Path, recipe: Recipe, repository: Repository, config: Any, path: Path) -> int:
    tokenizer = pretrained.load_tokenizer(repository)
    with contextlib.closing(_with_progress(read_pieces(data, recipe.text_field))) as pieces:
        return write_tokens(pieces, tokenizer, config.get_text_config().vocab_size, path)


def _check_evaluation(args: argparse.Namespace, recipe: Recipe) -> None:
    if args.eval_every and not recipe.eval_fraction:
        raise MeshwrightError("--eval-every needs a run started with --eval-fraction above 0")


def _with_progress(pieces: Iterator[Piece]) -> Generator[Piece, None, None]:
    with tqdm(desc="tokenizing", unit="char", unit_scale=True, delay=2, disable=None) as bar:
        for piece in pieces:
            yield piece
            bar.update(len(piece.text))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _launch() -> str:
    """The same for all attempts of one torchrun."""
    return f"{socket.gethostname()}/{os.getppid()}/{os.environ.get('TORCHELASTIC_RUN_ID')}"


def _is_restart(folder: RunFolder) -> bool:
    # The count alone is not enough: torchrun also retries a launch that found OUT taken.
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
    return restarts > 0 and folder.read_record().launch == _launch()
