"""Checks that an eager forward and its backward are one computation, on all ranks together."""

from __future__ import annotations

import contextlib
import math
import struct
import weakref
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright._torch import AutogradNode
from meshwright.batch import Batch
from meshwright.comm import world
from meshwright.eager.scalar_outputs import given_gradient
from meshwright.errors import CommunicationError, InexactError
from meshwright.model.accumulation import reduce_gradients
from meshwright.model.repeated_work import counting_repeats
from meshwright.plan.parallelized import Parallel
from meshwright.tensor import order, replicated, tags
from meshwright.tensor.dispatch import OWN_COLLECTIVE
from meshwright.tensor.gradient_layout import GradientLayout, is_hooked
from meshwright.tensor.nested import leaves_of, tensors_of
from meshwright.tensor.sharded import ShardedTensor


class Lockstep:
    """Checks that the ranks run their ops in the same order, and weight the loss alike.

    The first pass of each kind runs under an `order.OrderCheck`, which is slow but safe in any
    order. If the orders turn out to differ, all later passes do too. Otherwise they only compare a
    digest of their order when they end.
    """

    def __init__(self, model: nn.Module, state: Parallel, allows_collectives: bool) -> None:
        self._model = weakref.ref(model)
        self.state, self.grid, self.allows_collectives = state, state.grid, allows_collectives
        self.trail = 0
        """A digest of the modules called since the last comparison, in order."""
        self._orders_differ = self._in_forward = False
        self._checked_kinds: set[Hashable] = set()
        self._check: order.OrderCheck | None = None
        self._roots: dict[Hashable, list[AutogradNode]] = {}
        """For each kind of pass that waits for its backward, the nodes of its last outputs."""
        self._backward_id = -1
        self._loss_weight = 0.0
        """The sum of the magnitudes of the scalar gradients with which backward began."""

    @contextlib.contextmanager
    def forward(
        self, kind: Hashable, inputs: Batch, may_align: bool = True
    ) -> Iterator[list[object]]:
        """Wrap a forward pass. The caller appends its outputs to the yielded list, unless it fails.

        With `may_align`, autograd's nodes may be renumbered into one order for all ranks.
        """
        outputs: list[object] = []
        if self._in_forward or len(self.grid.ranks) == 1:
            yield outputs
            return
        if not _torch.in_backward():
            GradientLayout.postponed.clear()  # what a backward pass has left by failing
        kind, collectives = (kind, torch.is_grad_enabled()), self._count_collectives()
        is_checked = self._orders_differ or kind not in self._checked_kinds
        if is_checked:
            self._start_check()
            for path, leaf in leaves_of(inputs):
                if isinstance(leaf, ShardedTensor) and not getattr(leaf, "_tag", 0):
                    leaf._tag = order.tag_for(path)
        elif self._check is not None:
            self._stop_check()
        self._in_forward, has_failed = True, True
        is_counted = is_checked and torch.is_grad_enabled()
        try:
            with counting_repeats(self.state) if is_counted else contextlib.nullcontext():
                yield outputs
            if outputs:
                nodes = self._end_forward(outputs, is_checked, collectives)
                if self._orders_differ and may_align and nodes:
                    self._roots[kind] = nodes
                    order.align_backward([node for some in self._roots.values() for node in some])
                self._checked_kinds.add(kind)
                has_failed = False
        finally:
            self._in_forward = False
            if has_failed:
                self.trail = 0
                self._stop_check()
                replicated.ledger(self.grid).discard()

    def _end_forward(self, outputs: object, is_checked: bool, before: int) -> list[AutogradNode]:
        """Hook the outputs' nodes, and return them. `before` counts the earlier collectives."""
        order.require(self.grid, 0, "the end of forward")
        self._orders_differ |= bool(order.active and order.active.differs)
        if self._count_collectives() != before:
            raise InexactError(f"the model or the loss calls {OWN_COLLECTIVE}")
        nodes = list(dict.fromkeys(t.grad_fn for t in tensors_of(outputs) if t.grad_fn is not None))
        for node in nodes:
            node.register_prehook(_torch.OwnHook(self._on_gradient, is_checked, before))
        sharded = {t.grad_fn for t in tensors_of(outputs) if isinstance(t, ShardedTensor)}
        for node in filter(None, sharded):
            node.register_prehook(_torch.OwnHook(self._note_plain_gradients))
        if is_checked:
            self.trail = 0
            if not nodes and not self._roots:
                self._stop_check()
        elif not nodes:
            self._compare(0, is_checked)
        return nodes

    def _note_plain_gradients(self, grads: Sequence[Tensor | None]) -> None:
        for grad in grads:
            if type(grad) is torch.Tensor and grad.ndim:
                replicated.ledger(self.grid).note("the gradient of the model's output", grad)

    def _on_gradient(
        self, is_checked: bool, collectives: int, grads: Sequence[Tensor | None]
    ) -> None:
        given = [given_gradient(grad) for grad in grads if grad is not None]
        present = [grad for grad in given if grad.ndim or type(grad) is torch.Tensor]
        # What follows a loss that the model itself returned cannot be a part of it.
        if self._count_collectives() != collectives and any(g.ndim or g != 1 for g in present):
            raise InexactError(f"between forward and backward the program calls {OWN_COLLECTIVE}")
        if self._backward_id != _torch.running_backward_id():
            self._backward_id, self._loss_weight = _torch.running_backward_id(), 0.0
            order.arrivals[self.grid.ranks] = 0
            if is_checked:
                self._start_check()
            elif _torch.is_plain_backward() and self.state.loss_scale is None:
                self._allow_buckets()
            end = partial(self._end_backward, self._backward_id, is_checked)
            _torch.after_backward(partial(end, self._count_collectives()))
        scalars = [grad for grad in present if not grad.ndim]
        self._loss_weight += sum(abs(grad.item()) for grad in scalars if grad.is_cpu or is_checked)

    def _allow_buckets(self) -> None:
        """Let the sums of unhooked weights wait, unless one rank has hooks of its own, to log."""
        model = self._model()
        if model is None or order.active or GradientLayout.accumulates_at is not None:
            return
        free = {at: weight for at, weight in enumerate(model.parameters()) if not is_hooked(weight)}
        digests = world.group(self.grid.ranks).all_gather_ints([hash(tuple(free))])
        if all(digest == digests[0] for digest in digests):
            waiting = GradientLayout.postponed.setdefault(self._backward_id, {})
            for weight in free.values():
                waiting.setdefault(weight, False)

    def _end_backward(self, backward_id: int, is_checked: bool, collectives: int) -> None:
        waiting = GradientLayout.postponed.pop(backward_id, {})
        order.require(self.grid, 0, "the end of backward")
        if not self._in_forward:
            self._stop_check()
        self._compare(order.arrivals[self.grid.ranks], is_checked)
        # Not in place: a hook on an activation may have kept a view of a weight's gradient.
        postponed = [weight for weight, waits in waiting.items() if waits]
        reduce_gradients(postponed, shards_update=False, in_place=False)
        if self._count_collectives() != collectives:
            raise InexactError(f"backward calls {OWN_COLLECTIVE}")

    def _compare(self, arrivals: int, was_checked: bool) -> None:
        (weight_bits,) = struct.unpack("q", struct.pack("d", self._loss_weight))
        own = hash((self.trail, arrivals))
        self.trail, self._loss_weight = 0, 0.0
        reports, ledgers = replicated.gather_with_reports(self.grid, [own, weight_bits])
        if not was_checked and any(digest != own for digest, _ in reports):
            self._orders_differ = True
            raise CommunicationError(
                "the ranks have begun to run the model's modules in different orders, so the "
                f"results of this pass are wrong. {order.ADVICE}"
            )
        weights = [struct.unpack("d", struct.pack("q", bits))[0] for _, bits in reports]
        are_finite = all(map(math.isfinite, weights))
        if are_finite and not math.isclose(min(weights), max(weights), rel_tol=1e-4):
            raise CommunicationError(
                f"the ranks disagree on the loss: they weight the model's outputs by {weights}. "
                "Whatever it is computed from must be the same on every rank; a parameter is "
                "given rank 0's values if it is in the optimizer before parallelize"
            )
        replicated.ledger(self.grid).compare(ledgers)

    def _start_check(self) -> None:
        if not order.check_over(self.grid):
            self._check = tags.start_check(self.grid)

    def _stop_check(self) -> None:
        """Stop only this model's check, since another model's backward may still be to come."""
        if self._check is not None:
            self._orders_differ |= self._check.differs
            if order.active is self._check:
                order.set_check(None)
        self._check, self._roots = None, {}

    def _count_collectives(self) -> int:
        """The number of torch.distributed collectives that the user's code has made so far."""
        return 0 if self.allows_collectives else _torch.count_collectives(self.grid.ranks)
