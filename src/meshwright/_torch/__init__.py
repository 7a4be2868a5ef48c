"""Every private name of torch that the library relies on, so that an upgrade is checked here.

The files sort them by subject. Callers use them all as `_torch.name`.
"""

# ruff: noqa: F403

from meshwright._torch.autograd import *
from meshwright._torch.distributed import *
from meshwright._torch.fakes import *
from meshwright._torch.kernels import *
from meshwright._torch.modes import *
from meshwright._torch.modules import *
from meshwright._torch.ops import *
from meshwright._torch.overrides import *
from meshwright._torch.tensors import *
