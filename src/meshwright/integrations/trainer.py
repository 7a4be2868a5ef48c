"""`trainer`: a subclass of any `transformers.Trainer` that trains on a mesh.

It is `(_Outermost, cls, _Innermost, Trainer)`. `_Innermost` replaces methods of Trainer, so that
`cls` may still extend them. `_Outermost` sees each call before `cls` does.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any, TypeVar

import torch
import transformers

from meshwright.comm import world
from meshwright.eager.hooks import in_train_step
from meshwright.errors import MeshwrightError
from meshwright.integrations import meta
from meshwright.integrations.accelerator import Accelerator, unwrapped_optimizer
from meshwright.integrations.loaders import example_batch
from meshwright.integrations.one_process import (
    arguments_for_one_process,
    one_process,
    scale_batches,
)
from meshwright.integrations.spreading import Spreader, check_mesh_and_plan
from meshwright.integrations.static_loss import StaticLoss
from meshwright.integrations.trainer_files import TrainerFiles
from meshwright.layout.mesh import Mesh
from meshwright.plan.plan import Plan

Kind = TypeVar("Kind", bound=type)

_REFUSED = {
    "fsdp": "use Plan(zero=3)",
    "deepspeed": "use Plan(zero=3)",
    "parallelism_config": "use the mesh's axes",
    "auto_find_batch_size": "give no mesh, and the planner finds one that fits",
    "use_liger_kernel": "turn it off",
    "use_vllm": "turn it off, and the model itself generates",
    "use_transformers_continuous_batching": "turn it off",
    "activation_offloading": "use gradient checkpointing",
    "save_on_each_node": "save to a shared file system",
}
_OWN_KERNELS = re.compile(r"[48]bit|32bit|bnb|paged|apex|lomo|layerwise")


def trainer(cls: Kind, mesh: Mesh | None = None, plan: Plan | None = None) -> Kind:
    """A subclass of `cls` that trains on the mesh. With no mesh, the planner chooses one.

    Its numbers are those of `cls` in one process, whose batch is `per_device_train_batch_size`
    times the ranks that cut rows.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise MeshwrightError(
            f"mw.trainer takes transformers.Trainer or a subclass of it, not {cls!r}"
        )
    if issubclass(cls, _Outermost):
        raise MeshwrightError(f"{cls.__name__} trains on a mesh already")
    check_mesh_and_plan(mesh, plan)
    bases: Any = _Outermost, *[cls] * (cls is not transformers.Trainer), _Innermost
    members = {"_mesh": mesh, "_plan": plan, "__doc__": cls.__doc__, "__module__": cls.__module__}
    return type(cls.__name__, bases, members)  # type: ignore[return-value]


class _Innermost(TrainerFiles):
    _whole_args: Any
    _compiles: bool

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        if args is None:
            args = transformers.TrainingArguments("tmp_trainer")
        if args is not self._whole_args:  # the subclass has made its own
            args = self._for_one_process(args)
        meta.restore_values(self._new_parameters)
        super().__init__(model, args, *more, **options)

    def _for_one_process(self, given: Any) -> Any:
        for name, advice in _REFUSED.items():
            if getattr(given, name, None):
                raise MeshwrightError(f"{name} cannot be used on a mesh: {advice}")
        if _OWN_KERNELS.search(name := str(getattr(given.optim, "value", given.optim))):
            raise MeshwrightError(
                f"optim={name!r} cannot update sharded weights: use one of torch's, with "
                "Plan(zero=1) or more to shard its state"
            )
        args = arguments_for_one_process(given, self._spreader.device)
        # A config that the subclass derives from ours has the whole batch's sizes already.
        is_derived = self._whole_args is not None
        scale_batches(args, self._spreader.row_ranks, given.world_size, is_derived)
        self._compiles = self._compiles or bool(args.torch_compile)
        args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
        self._whole_args = args
        return args

    def _build_accelerator_args(self, **options: Any) -> dict[str, Any]:
        self._accelerator_options = super()._build_accelerator_args(**options)
        return self._accelerator_options

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator = Accelerator(self._mesh, self._plan, **self._accelerator_options)
        self._spreader = self.accelerator.spreader
        self._spreader.on_planned = self._on_planned
        self.accelerator.scales_loaders, self.accelerator.example = False, self._example
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _on_planned(self) -> None:
        scale_batches(self.args, self._spreader.row_ranks, 1)
        self._train_batch_size = self.args.train_batch_size

    def _example(self) -> Any:
        if self.train_dataset is not None:
            return example_batch(self.get_train_dataloader())
        dataset = self.eval_dataset
        dataset = next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
        dataset = self._asked_dataset if dataset is None else dataset
        return None if dataset is None else example_batch(self.get_test_dataloader(dataset))

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Each rank moves only its share, later."""

    def _spread(self) -> None:
        optimizers = [unwrapped_optimizer(self.optimizer)] if self.optimizer else []
        self._spreader.spread(self.model, optimizers, self._example)

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        self._spread()
        self._static_loss = None
        return super()._inner_training_loop(*args, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        self._spread_for(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def predict(self, test_dataset: Any, *args: Any, **options: Any) -> Any:
        self._spread_for(test_dataset)
        return super().predict(test_dataset, *args, **options)

    def _spread_for(self, dataset: Any) -> None:
        """Before a loader is made, since the planner's choice decides its batch size."""
        self._asked_dataset = dataset
        self._spread()
        if self.model not in self.accelerator._models:
            self.accelerator.prepare_model(self.model)

    def hyperparameter_search(self, *args: Any, **options: Any) -> Any:
        raise MeshwrightError(
            "hyperparameter_search cannot run on a mesh: start one run for each trial"
        )


class _Outermost:
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        self._spreader = Spreader(self._mesh, self._plan)
        self._whole_args = self._static_loss = self._asked_dataset = None
        self._compiles = False

        def converted(value: Any) -> Any:
            is_config = isinstance(value, transformers.TrainingArguments)
            return self._for_one_process(value) if is_config else value

        args = tuple(map(converted, args))
        options = {name: converted(value) for name, value in options.items()}
        is_named = isinstance(args[0] if args else options.get("model"), str)
        if is_named and world.world_size() > 1 and meta.can_start_empty(self._whole_args, options):
            loading = self._whole_args.model_init_kwargs or {}
            self._whole_args.model_init_kwargs = loading | meta.EMPTY
        with meta.new_parameters() as self._new_parameters:
            super().__init__(*args, **options)
        del self._new_parameters

    def train(self: Any, *args: Any, **options: Any) -> Any:
        with one_process():
            return super().train(*args, **options)  # type: ignore[misc]

    def evaluate(self: Any, *args: Any, **options: Any) -> Any:
        with one_process():
            return super().evaluate(*args, **options)  # type: ignore[misc]

    def predict(self: Any, *args: Any, **options: Any) -> Any:
        with one_process():
            return super().predict(*args, **options)  # type: ignore[misc]

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        stock = super().compute_loss  # type: ignore[misc]
        trains = self.is_in_train and model is self.model and torch.is_grad_enabled()
        if not trains or args or options.get("return_outputs") or in_train_step.get():
            return stock(model, inputs, *args, **options)
        if self._static_loss is None:
            self._static_loss = StaticLoss(self, stock, self._compiles)
        return self._static_loss(inputs, options)

    def _precompute_ref_logps(self: Any, *args: Any, **options: Any) -> Any:
        """DPOTrainer runs the model while it is being set up."""
        self._spread()
        return super()._precompute_ref_logps(*args, **options)  # type: ignore[misc]
