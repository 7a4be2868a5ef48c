"""`Accelerator`: accelerate's, for one process whose device is the mesh."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn
from torch.utils.data import DataLoader

from meshwright.checkpoint.load import load
from meshwright.checkpoint.save import save
from meshwright.comm import world
from meshwright.eager.gradients import gradient_norm, optimized_parameters, scale_gradients
from meshwright.eager.state import full_state_dict
from meshwright.errors import MeshwrightError
from meshwright.integrations.loaders import example_batch, whole_batches
from meshwright.integrations.one_process import barrier, local_rank, one_process, share_generators
from meshwright.integrations.spreading import Spreader
from meshwright.layout.mesh import Mesh
from meshwright.plan.parallelized import parallel_state
from meshwright.plan.plan import Plan
from meshwright.tensor.nested import map_tensors
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.spec import world_grid
from meshwright.train.accumulation import accumulating, reduce_gradients
from meshwright.train.stock_trainers import PREPARED, refuse_stock_trainers
from meshwright.train.update import Update

_OTHER_ENGINES = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)


class Accelerator(accelerate.Accelerator):
    """The loop's numbers are those of one process, whose batches are the prepared loaders'.

    A prepared loader's batch is its own times the ranks that cut rows. With no mesh, the planner
    chooses one in `prepare`. `options` are accelerate's.
    """

    _models: list[Any]
    _optimizers: list[Any]
    autocast_handler: Any

    def __init__(self, mesh: Mesh | None = None, plan: Plan | None = None, **options: Any) -> None:
        self.spreader = Spreader(mesh, plan)
        self.scales_loaders, self.shards_update = True, False
        self.example: Callable[[], Any] = lambda: None
        super().__init__(**{"cpu": self.device.type == "cpu", **options})
        if self.state.distributed_type in _OTHER_ENGINES or self.parallelism_config:
            raise MeshwrightError(
                "the mesh takes the place of FSDP, DeepSpeed and accelerate's parallelism_config: "
                "turn them off, and use Plan(zero=3) or the mesh's axes"
            )
        if self.fp8_enabled or self.state.dynamo_plugin.backend != "NO":
            raise MeshwrightError("accelerate's fp8 and dynamo backends cannot run on a mesh")
        self.spreader.use_precision(self.mixed_precision if self.native_amp else None)
        self.scaler = None  # the plan scales the loss
        self.autocast_handler = dataclasses.replace(
            self.autocast_handler or AutocastKwargs(), cache_enabled=False
        )

    num_processes, process_index, distributed_type = 1, 0, DistributedType.NO
    use_distributed = False

    @property
    def device(self) -> torch.device:
        return self.spreader.device

    @property
    def is_main_process(self) -> bool:
        return world.rank() == 0

    @property
    def is_local_main_process(self) -> bool:
        return local_rank() == 0

    def wait_for_everyone(self) -> None:
        barrier()

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        loaders = [each for each in objects if isinstance(each, DataLoader)]
        optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
        models = [each for each in objects if isinstance(each, nn.Module)]
        if loaders and self.scales_loaders and not self._dataloaders:
            self.example = lambda: example_batch(self._whole(loaders[0], self.spreader.row_ranks))
        for model in sorted(models, key=lambda model: not _training(model, optimizers)):
            self.spreader.spread(model, _training(model, optimizers), self.example)
        has_scheduler = any(isinstance(o, torch.optim.lr_scheduler.LRScheduler) for o in objects)
        if loaders and has_scheduler and self._row_ranks() > 1 and self.is_main_process:
            warnings.warn(
                f"a prepared loader has 1/{self._row_ranks()} of the batches, and the scheduler "
                "steps once an update: if its length came from len(loader), prepare the loader "
                "before making it",
                stacklevel=2,
            )
        prepared = super().prepare(*objects, device_placement=device_placement)
        for model in models:
            refuse_stock_trainers(model)
        return prepared

    def prepare_model(self, model: Any, device_placement: Any = None, **_: Any) -> Any:
        self.spreader.spread(model, [], self.example)
        setattr(model, PREPARED, "_original_forward" in vars(model))
        super().prepare_model(model, device_placement=False, evaluation_mode=True)
        refuse_stock_trainers(model)
        return model

    def prepare_data_loader(self, loader: Any, device_placement: Any = None, *_: Any) -> Any:
        if getattr(loader, PREPARED, False):
            return super().prepare_data_loader(loader)
        if self.scales_loaders and not self.spreader.has_mesh:
            raise MeshwrightError(
                "a loader's batch size depends on the mesh, which the planner has yet to choose: "
                "prepare the model and the loader in one call, or give a mesh"
            )
        share_generators(self.device)
        prepared = accelerate.data_loader.prepare_data_loader(
            self._whole(loader, self._row_ranks()),
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=self.device_placement if device_placement is None else device_placement,
            dispatch_batches=False,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            non_blocking=self.non_blocking,
            use_stateful_dataloader=self.use_stateful_dataloader,
        )
        self._dataloaders.append(prepared)
        return prepared

    def _row_ranks(self) -> int:
        return self.spreader.row_ranks if self.scales_loaders and not self.split_batches else 1

    def _whole(self, loader: Any, row_ranks: int) -> Any:
        return whole_batches(loader, 1 if self.split_batches else row_ranks)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, _MeshOptimizer):
            optimizer = _MeshOptimizer(optimizer, self)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        shard_state(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared: AcceleratedScheduler = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # or it would step once for each rank
        return prepared

    def backward(self, loss: Tensor, **options: Any) -> None:
        with accumulating(self.spreader.plan.zero):
            super().backward(loss, **options)
        for model in dict.fromkeys(self._models) if self.sync_gradients else ():
            reduce_gradients(model.parameters(), self.shards_update)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """They are never scaled in `.grad`."""

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        state = parallel_state(self._models[0]) if self._models else None
        if norm_type != 2 or state is None:
            return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        with torch.no_grad():
            norm = gradient_norm(parameters, state)
            if max_norm != float("inf"):
                scale_gradients(parameters, (max_norm / (norm + 1e-6)).clamp(max=1.0), state)
        return norm

    def gather(self, tensor: Any) -> Any:
        return map_tensors(tensor, lambda t: t.full() if isinstance(t, ShardedTensor) else t)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        with one_process():
            return super().gather_for_metrics(self.gather(input_data), use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        with one_process():
            return super().reduce(self.gather(tensor), reduction, scale)

    def pad_across_processes(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        yield inputs

    def check_trigger(self) -> bool:
        return [1] in world.group(world_grid().ranks).all_gather_ints([super().check_trigger()])

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        return full_state_dict(model)

    def save_state(self, *args: Any, **options: Any) -> Any:
        with self._without_models() as trained:
            folder = super().save_state(*args, **options)
        for name, (model, optimizers) in trained.items():
            save(Path(folder) / name, model, optimizers or None)
        return folder

    def load_state(self, *args: Any, **options: Any) -> None:
        def load_models(_: Any, folder: str) -> None:
            for name, (model, optimizers) in trained.items():
                load(Path(folder) / name, model, optimizers or None)

        with self._without_models() as trained, self.register_load_state_pre_hook(load_models):
            super().load_state(*args, **options)
        share_generators(self.device)

    @contextlib.contextmanager
    def _without_models(self) -> Iterator[dict[str, tuple[nn.Module, list[Any]]]]:
        """accelerate keeps the rest: schedulers, samplers, generators and registered objects."""
        models, optimizers = self._models, self._optimizers
        trained = {
            f"model-{number}": (model, _training(model, optimizers))
            for number, model in enumerate(dict.fromkeys(models))
        }
        if sum(len(found) for _, found in trained.values()) != len(optimizers):
            raise MeshwrightError(
                "a saved optimizer must train one prepared model: put its models in an "
                "nn.ModuleDict and prepare that, or give each an optimizer"
            )
        self._models, self._optimizers = [], []
        try:
            yield trained
        finally:
            self._models, self._optimizers = models, optimizers

    def end_training(self) -> None:
        """The ranks part when the process ends."""
        for tracker in self.trackers:
            tracker.finish()


def _training(model: nn.Module, optimizers: list[Any]) -> list[Any]:
    """Those that hold some of the model's parameters, without accelerate's wrapper."""
    own = set(model.parameters())
    found = [each for each in optimizers if not own.isdisjoint(optimized_parameters(each))]
    return [unwrapped_optimizer(each) for each in found]


def unwrapped_optimizer(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


@torch.no_grad()
def shard_state(optimizer: Any) -> None:
    """State that was made or loaded whole takes its parameter's layout."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(parameter, ShardedTensor) else ():
            if type(value) is Tensor and value.shape == parameter.shape and key != "step":
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


class _MeshOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: Any, accelerator: Accelerator) -> None:
        super().__init__(unwrapped_optimizer(optimizer), device_placement=False)
        self._accelerator = accelerator
        self._update: Update | None = None

    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if self._update is None and closure is None:
            for model in self._accelerator._models:
                if _training(model, [self]) and (state := parallel_state(model)):
                    self._update = Update(model, self.optimizer, state, None, static=False)
        if self._update is None or closure is not None:
            self.optimizer.step(closure)
            return
        update = self._update
        update.begin(optimized_parameters(self), keeps=True)
        update.reduce()
        if update.state.loss_scale is not None:
            update.measure_norm()
            update.check_overflow()
            assert update.norm is not None
            self._is_overflow = not update.norm.isfinite()  # the scheduler must know
        update.call_optimizer()
