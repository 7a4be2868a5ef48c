"""The errors that the library raises on purpose, and how to tell them from its bugs."""

import traceback
from pathlib import Path


class MeshwrightError(Exception):
    """The base of every error that the library raises on purpose."""


class LayoutError(MeshwrightError, ValueError):
    """A mesh or a placement makes no sense, or does not fit its tensor."""


class PlanError(MeshwrightError, ValueError):
    """A plan makes no sense, or does not fit its model or mesh."""


class CaptureError(MeshwrightError):
    """A model cannot be recorded as a static program."""


class NoBreakError(CaptureError):
    """The same, where a graph break would not help."""


class InexactError(MeshwrightError):
    """The result could not be made equal to one device's."""


class CommunicationError(MeshwrightError, RuntimeError):
    """A peer died, stalled or disagrees."""


class CheckpointError(MeshwrightError):
    """A stored file is missing, damaged or does not fit the model."""


def is_our_fault(error: BaseException) -> bool:
    """Whether a line of the library raised it by accident, rather than code that it called.

    PyTorch's C++ has no frames, so a RuntimeError is taken to be from there.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_here = Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parent)
    return is_here and not isinstance(error, MeshwrightError | RuntimeError)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
