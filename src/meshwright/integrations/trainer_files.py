"""What a Trainer writes and reads.

A checkpoint's folder has the exported model, which `from_pretrained` opens, and Trainer's own
state. Its folder `meshwright` has the weights, the optimizer and the scheduler, for any mesh.
"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from meshwright.checkpoint.huggingface.adapters import is_wrapped
from meshwright.checkpoint.huggingface.export import export
from meshwright.checkpoint.load import load
from meshwright.checkpoint.save import save
from meshwright.comm import world
from meshwright.comm.lifeline import can_restart
from meshwright.errors import CheckpointError
from meshwright.integrations.accelerator import shard_state, unwrapped_optimizer
from meshwright.integrations.meta import pretrained_name
from meshwright.integrations.one_process import barrier
from meshwright.tensor.nested import map_tensors
from meshwright.tensor.sharded import full_of
from meshwright.train.loader.noise import Noise

_OURS = "meshwright"


class TrainerFiles(transformers.Trainer):
    def _spread(self) -> None:
        raise NotImplementedError

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if resume_from_checkpoint is True:
            everyone = world.everyone()
            newest = everyone.all_gather_json(_newest_whole(Path(self.args.output_dir)))[0]
            # A command that is to be restarted must also serve for the first start.
            resume_from_checkpoint = newest or (None if can_restart() else True)
        return super().train(resume_from_checkpoint, *args, **options)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        self._spread()
        if state_dict is not None:  # a subclass has picked what to save
            super()._save(output_dir, map_tensors(state_dict, full_of))
            return barrier()
        export(folder, self.model)
        if self.args.should_save:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        barrier()

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        super()._save_checkpoint(*args, **options)
        barrier()  # the first rank writes the trainer's state, and deletes older checkpoints

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict(), "rows": self._rows_an_update()}
        contents = Path(output_dir) / _OURS, self.model, unwrapped_optimizer(self.optimizer), extra
        base, revision = pretrained_name(self.model)
        if base and is_wrapped(self.model):
            with contextlib.suppress(CheckpointError):  # its files are gone, or are not its own
                save(*contents, base=base, revision=revision)
                return
        save(*contents)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:  # all ranks have the same
            super()._save_rng_state(output_dir)

    def _rows_an_update(self) -> int:
        return self.args.train_batch_size * self.args.gradient_accumulation_steps

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not (self.is_in_train and (Path(resume_from_checkpoint) / _OURS).is_dir()):
            self._load_weights(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._load_weights(Path(self.state.best_model_checkpoint))
        barrier()  # the first rank goes on to delete the other checkpoints

    def _load_weights(self, folder: Path) -> None:
        if not folder.is_dir():
            raise CheckpointError(f"there is no checkpoint at {folder}")
        self._spread()
        with Noise(None).seeded(None):  # the generators are put back
            load(folder / _OURS if (folder / _OURS).is_dir() else folder, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not (folder := Path(checkpoint) / _OURS).is_dir():
            if (Path(checkpoint) / OPTIMIZER_NAME).is_file():  # the stock class wrote it
                super()._load_optimizer_and_scheduler(checkpoint)
                shard_state(self.optimizer)
            return
        with Noise(None).seeded(None):
            extra = load(folder, self.model, unwrapped_optimizer(self.optimizer))
        if extra["rows"] != self._rows_an_update() and not self.args.ignore_data_skip:
            raise CheckpointError(
                f"{checkpoint} was trained on {extra['rows']} rows an update, and this run has "
                f"{self._rows_an_update()}, so it would skip the wrong ones. That is "
                "per_device_train_batch_size x the ranks that cut rows x "
                "gradient_accumulation_steps: keep it the same, or set ignore_data_skip=True"
            )
        self.lr_scheduler.load_state_dict(extra["scheduler"])


def _newest_whole(output: Path) -> str | None:
    """Trainer writes its state last, so a folder without it was cut off while it was saved."""
    folders = [f for f in output.glob("checkpoint-*") if f.name.partition("-")[2].isdecimal()]
    for folder in sorted(folders, key=lambda f: -int(f.name.partition("-")[2])):
        with contextlib.suppress(OSError, ValueError):
            json.loads((folder / TRAINER_STATE_NAME).read_bytes())
            return str(folder)
    return None
