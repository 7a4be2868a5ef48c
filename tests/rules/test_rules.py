"""Every rule against the unsharded op, on random layouts."""

import random
import zlib

import pytest
import torch
from rule_samples import FAMILIES, calls_of
from rule_simulation import Laid, Simulation, listed

from layout.layout_samples import grid_of, random_layout
from meshwright.rules.call import map_leaves
from meshwright.rules.table import TAGGED_POINTWISE, _rules, rewrite_for, rule_for

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

GRIDS = [grid_of(tp=2), grid_of(tp=3), grid_of(dp=2, tp=2), grid_of(a=3, tp=2)]
GRIDS += [grid_of(dp=2, cp=2)]
CUDA_ONLY = ("flash_attention", "efficient_attention", "cudnn_attention", "_fused_rms_norm")
CUDA_ONLY += ("attention_forward", "attention_forward.default", "_cell", "_cell_backward_impl")
MODEL_OPS = """
    _grouped_mm.default _log_softmax.default _log_softmax_backward_data.default
    _safe_softmax.default _scaled_dot_product_flash_attention_for_cpu.default
    _scaled_dot_product_flash_attention_for_cpu_backward.default _softmax.default
    _softmax_backward_data.default _to_copy.default _unsafe_view.default abs.default add.Tensor
    add_.Tensor addmm.default alias.default arange.default bernoulli_.float bitwise_and.Tensor
    bmm.default cat.default clone.default constant_pad_nd.default convolution.default
    convolution_backward.default copy_.default cos.default cumsum.default detach.default div.Scalar
    div.Tensor div_.Scalar div_.Tensor embedding.default embedding_dense_backward.default
    empty.memory_format empty_like.default eq.Scalar expand.default fill_.Tensor
    floor_divide.default full_like.default gather.default ge.Scalar ge.Tensor gelu.default
    gelu_backward.default gt.Scalar gt.Tensor histc.default index.Tensor index_copy_.default
    index_put.default index_select.default le.Tensor lift_fresh_copy.default log.default lt.Scalar
    masked_fill_.Scalar max_pool2d_with_indices.default max_pool2d_with_indices_backward.default
    mean.dim minimum.default mm.default mul.Scalar mul.Tensor native_batch_norm.default
    native_batch_norm_backward.default native_layer_norm.default native_layer_norm_backward.default
    neg.default new_ones.default new_zeros.default nll_loss_backward.default
    nll_loss_forward.default ones_like.default permute.default pow.Tensor_Scalar relu.default
    repeat.default rsqrt.default scalar_tensor.default scatter.src select.int
    select_backward.default silu.default silu_backward.default sin.default slice.Tensor
    slice_backward.default sort.default split.Tensor squeeze.dim sub.Tensor sum.dim_IntList
    t.default tanh.default tanh_backward.default threshold_backward.default topk.default
    transpose.int unsqueeze.default view.default where.self zeros.default zeros_like.default
"""


def check(op, args, kwargs, seed):
    rng = random.Random(seed)
    grid = rng.choice(GRIDS)
    simulation = Simulation(grid, backward=rng.random() < 0.3)
    plain_args, plain_kwargs = map_leaves(torch.Tensor, torch.clone, args, kwargs)
    expected = listed(op(*plain_args, **plain_kwargs))
    chance = rng.choice([0.5, 1])

    def lay(tensor):
        layout = random_layout(rng, grid, tensor.shape, tensor.dtype)
        return simulation.lay(tensor, layout if rng.random() < chance else None, rng.random() < 0.2)

    wanted = [
        random_layout(rng, grid, t.shape, partial=0) if t is not None and seed % 3 == 0 else None
        for t in expected
    ]
    args, kwargs = map_leaves(torch.Tensor, lay, args, kwargs)
    try:
        results = listed(simulation.run(op, args, kwargs, wanted))
        for result, value in zip(results, expected, strict=True):
            if value is not None and "empty" not in op.name():
                result = result.value if isinstance(result, Laid) else result
                torch.testing.assert_close(result, value, equal_nan=True)
    except Exception as error:
        error.add_note(f"{op} seed={seed} args={args} kwargs={kwargs} wanted={wanted}")
        raise
    return simulation.decisions[0]


@pytest.mark.parametrize("trials", [6, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_rules_give_the_unsharded_result(family, trials):
    divided = total = 0
    for index, (op, args, kwargs) in enumerate(calls_of(family)):
        is_incidental = family is not FAMILIES[0] and torch.Tag.pointwise in op.tags
        for trial in range(1 if is_incidental else trials):
            decision = check(op, args, kwargs, zlib.crc32(f"{index} {trial}".encode()))
            divided += any(not layout.is_replicated for layout in decision.operands)
            total += 1
    assert divided > total / 4


def test_every_rule_has_a_sample():
    sampled = {TAGGED_POINTWISE}
    for op, _, _ in (call for family in FAMILIES for call in calls_of(family)):
        name, overload = op._schema.name, op._schema.overload_name or "default"
        sampled |= {name, f"{name}.{overload}", name.removesuffix("_")}
    missing = [
        name
        for name in sorted(_rules)
        if name not in sampled
        and name.startswith(("aten::", "meshwright::"))
        and not name.removesuffix("_backward").endswith(CUDA_ONLY)
    ]
    assert not missing


def test_the_ops_of_common_models_have_rules():
    for name in MODEL_OPS.split():
        packet, overload = name.split(".")
        op = getattr(getattr(torch.ops.aten, packet), overload)
        takes_tensors = any("Tensor" in str(argument.type) for argument in op._schema.arguments)
        assert rule_for(op) or rewrite_for(op) or not takes_tensors, op
