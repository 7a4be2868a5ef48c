"""Lightning on a mesh. It sees one device, and its checkpoints are Meshwright's folders.

    meshwright run -n 2 examples/lightning_recipe.py runs/lightning

Copy `MeshStrategy`, and call `mw.parallelize` in `configure_model`. A second start resumes.
"""

import os
import shutil
import sys

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import meshwright as mw


class MeshStrategy(SingleDeviceStrategy):
    """Every rank loads the global batch, and only the first logs."""

    def __init__(self):
        local_rank, has_gpu = int(os.environ["LOCAL_RANK"]), torch.cuda.is_available()
        super().__init__(f"cuda:{local_rank}" if has_gpu else "cpu")
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
        self.global_rank, self.local_rank = dist.get_rank(), local_rank

    @property
    def is_global_zero(self):
        return self.global_rank == 0

    def barrier(self, name=None):
        dist.all_reduce(torch.zeros(1))

    def broadcast(self, obj, src=0):
        dist.broadcast_object_list(held := [obj], src, device=torch.device("cpu"))
        return held[0]

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        has_optimizers = checkpoint.get("optimizer_states")
        rest = checkpoint | {"state_dict": {}, "optimizer_states": []}
        mw.save(filepath, self.lightning_module, self.optimizers if has_optimizers else None, rest)

    def load_checkpoint(self, checkpoint_path, weights_only=None):
        self.loaded = checkpoint_path
        return mw.load(checkpoint_path, self.lightning_module)

    def load_model_state_dict(self, checkpoint, strict=True):
        """`load_checkpoint` has filled the model."""

    def load_optimizer_state_dict(self, checkpoint):
        mw.load(self.loaded, self.lightning_module, self.optimizers)

    def remove_checkpoint(self, filepath):
        if self.is_global_zero:
            shutil.rmtree(filepath)


class Regression(lightning.LightningModule):
    def __init__(self, mesh=None, plan=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 33), nn.GELU(), nn.Linear(33, 1))
        self.spread = mesh and (mesh, plan)

    def configure_model(self):
        if self.spread:  # Lightning calls this again for each of fit, validate and test
            mw.parallelize(self, None, *self.spread, example=torch.ones(5, 8))
            self.spread = None

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self(batch), batch.sin().sum(1, keepdim=True))
        self.log("loss", loss.item(), prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def fit(folder, epochs, mesh=None, plan=None):
    """With no mesh, plain Lightning in one process."""
    lightning.seed_everything(0)
    model = Regression(mesh, plan)
    loader = torch.utils.data.DataLoader(torch.randn(23, 8), batch_size=5)
    trainer = lightning.Trainer(
        strategy=MeshStrategy() if mesh else "auto",
        devices=1,
        use_distributed_sampler=False,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        callbacks=ModelCheckpoint(folder, save_last=True),
    )
    last = os.path.join(folder, "last.ckpt")
    trainer.fit(model, loader, ckpt_path=last if os.path.exists(last) else None)
    return model


if __name__ == "__main__":
    fit(sys.argv[1], 3, mw.Mesh(dp=-1), mw.Plan(zero=3))
