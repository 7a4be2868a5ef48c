"""`trainer`: a subclass of any `transformers.Trainer` that trains on a mesh.

Its method resolution order is `_Outermost`, the user's class, `_Innermost`, `Trainer`. `_Innermost`
replaces methods of Trainer, so that the user's class may still extend them. `_Outermost` sees each
call before that class does.
"""

from __future__ import annotations

import contextlib
import inspect
import numbers
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from meshwright._torch import Args, Kwargs
from meshwright.batch import Batch
from meshwright.comm import world
from meshwright.errors import MeshwrightError
from meshwright.integrations import _private, meta
from meshwright.integrations.accelerator import Accelerator, unwrapped_optimizer
from meshwright.integrations.divergence import sharding_trl_divergence
from meshwright.integrations.loaders import example_batch
from meshwright.integrations.one_process import (
    arguments_for_one_process,
    one_process,
    scale_batches,
    sync_ranks,
)
from meshwright.integrations.parallelizer import Parallelizer, check_mesh_and_plan
from meshwright.integrations.rewards import shared_scores
from meshwright.integrations.static_loss import StaticLoss, user_gets_the_loss
from meshwright.integrations.trainer_files import Stock, TrainerFiles
from meshwright.layout.mesh import Mesh
from meshwright.model.adoption import state_of
from meshwright.model.inputs import in_train_step
from meshwright.plan.plan import Plan
from meshwright.tensor import replicated

TrainerClass = TypeVar("TrainerClass", bound=type)

_REFUSED = {
    "fsdp": "use Plan(zero=3)",
    "deepspeed": "use Plan(zero=3)",
    "parallelism_config": "use the mesh's axes",
    "auto_find_batch_size": "give no mesh, and the planner finds one that fits",
    "use_liger_kernel": "turn it off",
    "use_vllm": "turn it off, and the model itself generates",
    "use_transformers_continuous_batching": "turn it off",
    "save_on_each_node": "save to a shared file system",
}
_OPTIMIZERS = """
    adamw_torch adamw_torch_fused sgd adagrad rmsprop adafactor adamw_anyprecision galore_adamw
    galore_adafactor grokadamw apollo_adamw stable_adamw schedule_free_adamw schedule_free_radam
    schedule_free_sgd adamw_bnb_8bit adamw_8bit paged_adamw_8bit paged_adamw_32bit lion_8bit
    lion_32bit paged_lion_8bit paged_lion_32bit rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit
"""
"""Trainer's optimizers that work on sharded tensors: those of ordinary ops, and bitsandbytes'."""
_CONTROLS = (
    "should_training_stop",
    "should_epoch_stop",
    "should_save",
    "should_evaluate",
    "should_log",
)


def trainer(
    cls: TrainerClass, mesh: Mesh | None = None, plan: Plan | None = None, *, static: bool = True
) -> TrainerClass:
    """Make a subclass of a transformers or TRL trainer that trains on a mesh.

    The global batch is `per_device_train_batch_size` times the mesh's data-parallel size, or with
    no mesh times the number of processes. The results are those that `cls` gives in one process
    with that batch.

    Args:
        cls: `transformers.Trainer` or a subclass, such as `SFTTrainer`.
        mesh: The ranks and their axes. With None, the planner chooses.
        plan: How to use the mesh. What it sets, the planner keeps.
        static: False runs every step eagerly.

    Returns:
        A class that takes the arguments of `cls`.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise MeshwrightError(
            f"mw.trainer takes transformers.Trainer or a subclass of it, not {cls!r}"
        )
    if issubclass(cls, _Outermost):
        raise MeshwrightError(f"{cls.__name__} trains on a mesh already")
    check_mesh_and_plan(mesh, plan)
    inner = (_Innermost,) if cls is transformers.Trainer else (cls, _Innermost)
    members: dict[str, object] = {"__doc__": cls.__doc__, "__module__": cls.__module__}
    members |= {"_mesh": mesh, "_plan": plan, "_stock_class": cls, "_is_static": static}
    return type(cls.__name__, (_Outermost, *inner), members)  # type: ignore[return-value]


class _TrainersAccelerator(Accelerator):
    serves_trainer = True


class _Innermost(TrainerFiles):
    """Each `_mesh_` method replaces one of Trainer's, which it gets as `stock`."""

    _global_args: transformers.TrainingArguments
    _compiles: bool
    _parallelizer: Parallelizer
    neftune_hook_handle: RemovableHandle

    def __init__(
        self,
        model: nn.Module | None = None,
        args: transformers.TrainingArguments | None = None,
        *more: object,
        **options: object,
    ) -> None:
        if args is None:
            args = transformers.TrainingArguments("tmp_trainer")
        if args is not self._global_args:  # the subclass has made its own
            args = self._for_one_process(args)
        if isinstance(model, nn.Module):
            meta.restore_adapters(model, self._new_parameters)
        super().__init__(model, args, *more, **options)
        self._load_models_with(device_map=None)  # a reference model may follow
        # That callback would save as soon as its own rank has the signal, without the others.
        handlers = self.callback_handler.callbacks
        has_jit = any(isinstance(each, JITCheckpointCallback) for each in handlers)
        self._preemption = self.pop_callback(JITCheckpointCallback) if has_jit else None

    def _for_one_process(
        self, given: transformers.TrainingArguments
    ) -> transformers.TrainingArguments:
        for name, advice in _REFUSED.items():
            if getattr(given, name, None):
                raise MeshwrightError(f"{name} cannot be used on a mesh: {advice}")
        if (name := getattr(given.optim, "value", given.optim)) not in _OPTIMIZERS.split():
            raise MeshwrightError(
                f"optim={name!r} is not known to update sharded weights rightly: use one of "
                "torch's, with Plan(zero=1) or more to shard its state. One that is made of "
                "ordinary ops can be given as optimizer_cls_and_kwargs"
            )
        args = arguments_for_one_process(given, self._parallelizer.device)
        if getattr(args, "activation_offloading", False):  # TRL's hooks would copy whole tensors
            vars(args)["activation_offloading"] = False
            plan = self._parallelizer.plan
            self._parallelizer.plan = replace(plan, offload=[*plan.offload, "activations"])
        # A config that the subclass derives from ours has the global batch's sizes already.
        is_derived = self._global_args is not None
        scale_batches(args, self._parallelizer.dp_size, given.world_size, is_derived)
        self._compiles = self._compiles or bool(args.torch_compile)
        args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
        self._global_args = args
        return args

    def _load_models_with(self, **options: object) -> None:
        """Pass `options` to `from_pretrained` until the trainer is made.

        On GPUs, TRL's default `device_map` would spread each rank's model over all of them.
        """
        args = self._global_args
        if hasattr(args, "model_init_kwargs"):
            given = args.model_init_kwargs
            self._mesh_setup.callback(setattr, args, "model_init_kwargs", given)
            args.model_init_kwargs = options | (given or {})

    def _mesh_accelerator_options(self, stock: Stock, **options: object) -> Kwargs:
        self._accelerator_options = stock(**options)
        return self._accelerator_options

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        plan = self._parallelizer.plan  # the arguments may have added to it
        self.accelerator = _TrainersAccelerator(self._mesh, plan, **self._accelerator_options)
        self.accelerator.parallelizer.named_source = self._parallelizer.named_source
        self._parallelizer, self.accelerator.example = self.accelerator.parallelizer, self._example
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def is_world_process_zero(self) -> bool:
        return world.rank() == 0

    def _example(self) -> Batch:
        try:
            return self._loaders_example()
        except AttributeError:
            if hasattr(self, "_mesh_setup"):  # a constructor may prepare a model before its loader
                return None
            raise

    def _loaders_example(self) -> Batch:
        if self.train_dataset is not None:
            return example_batch(self.get_train_dataloader())
        dataset = self.eval_dataset
        dataset = next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
        dataset = self._asked_dataset if dataset is None else dataset
        return None if dataset is None else example_batch(self.get_test_dataloader(dataset))

    def _mesh_move_model(self, stock: Stock, model: nn.Module, device: torch.device) -> None:
        """Do nothing: `parallelize` later moves only each rank's shards."""

    def _parallelize_model(self) -> None:
        optimizers = [unwrapped_optimizer(self.optimizer)] if self.optimizer else []
        self._parallelizer.parallelize_model(self.model, optimizers, self._example)

    def _mesh_training_loop(self, stock: Stock, *args: object, **options: object) -> object:
        self._parallelize_model()
        self._static_loss = None
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()
            noisy = next(m for m in self.model.modules() if "neftune_noise_alpha" in vars(m))
            self.neftune_hook_handle = noisy.register_forward_hook(_add_replicated_noise)
        result = stock(*args, **options)
        replicated.settle(self._parallelizer.grid.ranks)
        if self._preemption is not None:
            self._preemption.on_train_end(self.args, self.state, self.control)
        return result

    def _mesh_after_step(self, stock: Stock, *args: object, **options: object) -> None:
        self._agree_on_control()
        calls_back = self.control.should_log or self.control.should_save
        calls_back = calls_back or self.control.should_evaluate
        stock(*args, **options)
        if calls_back:
            self._agree_on_control()

    def _agree_on_control(self) -> None:
        """If a callback or SIGTERM asks one rank to stop, save or log, have all ranks do so."""
        sync_ranks("the end of a step")
        manager = self._preemption and self._preemption.jit_manager
        own = [bool(getattr(self.control, name)) for name in _CONTROLS]
        reports = world.everyone().all_gather_ints(
            [bool(manager and manager.is_checkpoint_requested), *own]
        )
        is_preempted, *controls = map(any, zip(*reports, strict=True))
        for name, value in zip(_CONTROLS, controls, strict=True):
            setattr(self.control, name, value)
        if is_preempted:
            if manager:
                manager.is_checkpoint_requested = False
            if self._saved_step != self.state.global_step:
                self._mesh_checkpoint_now()
            self.control.should_save, self.control.should_training_stop = False, True
            self.control.should_evaluate = False

    def get_eval_dataloader(self, eval_dataset: object = None) -> Any:
        self._parallelize_for(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def predict(self, test_dataset: object, *args: object, **options: object) -> object:
        self._parallelize_for(test_dataset)
        return super().predict(test_dataset, *args, **options)

    def _parallelize_for(self, dataset: object) -> None:
        self._asked_dataset = dataset
        self._parallelize_model()
        if self.model not in self.accelerator.prepared_models:
            self.accelerator.prepare_model(self.model)

    def hyperparameter_search(self, *args: object, **options: object) -> object:
        raise MeshwrightError(
            "hyperparameter_search cannot run on a mesh: start one run for each trial"
        )


def _add_replicated_noise(module: nn.Module, args: Args, output: Tensor) -> Tensor:
    """NEFTune draws into a plain tensor, and so gets the numbers of one process."""
    if not module.training:
        return output
    zeros = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
    return output + neftune_post_forward_hook(module, args, zeros)


class _Outermost(_private.TrlOverrides):
    def __init__(self: Any, *args: object, **options: object) -> None:
        self._parallelizer = Parallelizer(self._mesh, self._plan)
        self._global_args = self._static_loss = self._asked_dataset = None
        self._compiles = False

        def converted(value: object) -> object:
            is_config = isinstance(value, transformers.TrainingArguments)
            return self._for_one_process(value) if is_config else value

        args = tuple(map(converted, args))
        options = {name: converted(value) for name, value in options.items()}
        names = list(inspect.signature(self._stock_class.__init__).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | options
        with contextlib.ExitStack() as self._mesh_setup:
            named_source = meta.source_of_named(self._stock_class, self._global_args, given)
            self._parallelizer.named_source = named_source
            if isinstance(args[0] if args else options.get("model"), str):
                self._load_models_with(**meta.EMPTY if named_source else {"device_map": None})
            self._new_parameters = self._mesh_setup.enter_context(meta.new_parameters())
            super().__init__(*args, **options)
        del self._new_parameters, self._mesh_setup
        if named_source:  # at once, or whatever the script does to the weights would be lost
            if self.args.activation_checkpointing and not self._parallelizer.has_mesh:
                self.model.activation_checkpointing_enable()  # the planner must know
            self._parallelize_model()

    @contextlib.contextmanager
    def _mesh_running(self) -> Iterator[None]:
        with one_process(), shared_scores(self), sharding_trl_divergence():
            yield

    def train(self: Any, *args: object, **options: object) -> object:
        with self._mesh_running():
            return super().train(*args, **options)  # type: ignore[misc]

    def evaluate(self: Any, *args: object, **options: object) -> object:
        """Take rank 0's metrics, since they pick the best model and may steer the learning rate."""
        with self._mesh_running():
            metrics = super().evaluate(*args, **options)  # type: ignore[misc]
        if isinstance(metrics, dict):
            own = {k: float(v) for k, v in metrics.items() if isinstance(v, numbers.Real)}
            first = world.everyone().all_gather_json(own)[0]
            metrics.update({name: value for name, value in first.items() if own.get(name) != value})
        return metrics

    def predict(self: Any, *args: object, **options: object) -> object:
        with self._mesh_running():
            return super().predict(*args, **options)  # type: ignore[misc]

    def training_step(self: Any, *args: object, **options: object) -> object:
        is_static = self._is_static and not self.args.debug  # its hooks read every activation
        with self.accelerator.programs.turned(is_static, self._compiles):
            return super().training_step(*args, **options)  # type: ignore[misc]

    def compute_loss(
        self: Any, model: nn.Module, inputs: Kwargs, *args: object, **options: object
    ) -> object:
        stock = super().compute_loss  # type: ignore[misc]
        trains = self.accelerator.programs.is_on and model is self.model and torch.is_grad_enabled()
        is_plain_call = not args and not options.get("return_outputs")
        if not (trains and is_plain_call) or in_train_step.get():
            return stock(model, inputs, *args, **options)
        if user_gets_the_loss(self) or state_of(model) is None:
            return stock(model, inputs, **options)  # its module calls are programs
        if self._static_loss is None:
            self._static_loss = StaticLoss(self, stock, self._compiles)
        return self._static_loss(inputs, options)

    def _mesh_precompute_reference(
        self: Any, stock: Stock, *args: object, **options: object
    ) -> object:
        """TRL runs the model in its constructor, and passes the scores through a cache file.

        Its main process writes that. But ranks may share no folder, so each writes its own.
        """
        self._parallelize_model()
        self.accelerator.main_rank = world.rank()
        try:
            return stock(*args, **options)
        finally:
            self.accelerator.main_rank = 0
