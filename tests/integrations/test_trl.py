"""TRL's trainers on a mesh equal the stock classes in one process."""

import contextlib
import importlib
import warnings
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
import trl
from trainer_support import check, outcome, saved_model, texts, tiny

import meshwright as mw
import zoo
from meshwright.comm import host_memory
from meshwright.integrations.divergence import sharding_trl_divergence
from meshwright.integrations.head import shard_trl_head
from oracle import TOLERANCE, held_share, short_id, whole, world_of
from ranks import run_ranks

slow = pytest.mark.slow
LORA = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False}


def _sft(run, lora=False):
    """The model starts from its name, and so from the meta device."""
    args = run.args(
        trl.SFTConfig,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        max_length=16,
        pad_to_multiple_of=16,
    )
    trainer = run.trainer(trl.SFTTrainer)(
        model=str(run.folder / "base"),
        args=args,
        train_dataset=texts(20, "prompt", "completion"),
        eval_dataset=texts(5, "prompt", "completion", seed=1),
        peft_config=peft.LoraConfig(**LORA) if lora else None,
    )
    assert run.axes is None or trainer.accelerator.parallelizer.named_source
    trainer.train()
    trainer.save_model()
    return outcome(trainer)


@pytest.mark.parametrize(
    ("axes", "plan", "options"),
    [
        ({"dp": 2}, mw.Plan(zero=3), {"packing": True}),
        pytest.param(
            {"pp": 2},
            mw.Plan(microbatches=2),
            {"loss_type": "dft", "gradient_checkpointing": False},
            marks=slow,
        ),
        pytest.param({"tp": 2}, None, {"pad_to_multiple_of": None}, marks=slow),
        pytest.param({"dp": 2}, None, {"gradient_accumulation_steps": 1}, marks=slow),
        pytest.param({"dp": 2}, None, {"padding_free": True, "max_length": None}, marks=slow),
        pytest.param({"cp": 2}, mw.Plan(zero=1), {"packing": True}, marks=slow),
        pytest.param({"dp": 2, "pp": 2}, mw.Plan(zero=1, microbatches=2), {}, marks=slow),
    ],
    ids=short_id,
)
def test_sft_takes_the_static_step(axes, plan, options, tmp_path):
    saved_model(tmp_path, layers=axes.get("pp", 1))
    expected = check(_sft, tmp_path, axes, plan, **options)
    assert {"entropy", "num_tokens", "mean_token_accuracy"} < expected["history"][0].keys()


def _offloading(run):
    """Only the run on a mesh offloads: TRL's own hooks need a GPU."""
    if run.axes is None:
        return _sft(run)
    run.options = {**run.options, "activation_offloading": True}
    with mock.patch.object(host_memory, "copy_to_host", wraps=host_memory.copy_to_host) as copy:
        result = _sft(run)
    assert copy.call_count
    return result


@slow
def test_activation_offloading_is_the_plans_offload(tmp_path):
    saved_model(tmp_path)
    check(_offloading, tmp_path, {"dp": 2}, mw.Plan(zero=3))


@pytest.mark.slow
def test_sft_with_lora_saves_an_adapter(tmp_path):
    base = saved_model(tmp_path)
    expected = check(partial(_sft, lora=True), tmp_path, {"tp": 2}, save_strategy="epoch")
    size = lambda folder: sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
    assert 0 < size(tmp_path / "mesh/checkpoint-3/meshwright") < size(tmp_path / "base") / 2
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    opened = peft.PeftModel.from_pretrained(model, tmp_path / "mesh")
    torch.testing.assert_close(dict(opened.state_dict()), expected["weights"], **TOLERANCE)


def _one_after_another(run):
    """DPO goes on with the model that SFT has parallelized, and resumes from its own checkpoint."""
    sft = run.trainer(trl.SFTTrainer)(
        str(run.folder / "base"),
        run.args(trl.SFTConfig, pad_to_multiple_of=16),
        train_dataset=texts(4, "text"),
        peft_config=peft.LoraConfig(**LORA),
    )
    sft.train()
    args = run.args(trl.DPOConfig, pad_to_multiple_of=16, save_strategy="steps", save_steps=1)
    pairs = texts(8, "prompt", "chosen", "rejected")
    dpo = run.trainer(trl.DPOTrainer)(sft.model, args=args, train_dataset=pairs)
    dpo.train()
    unbroken = outcome(dpo)["weights"]
    dpo.train(f"{args.output_dir}/checkpoint-1")
    return unbroken, outcome(dpo)["weights"]


@slow
def test_one_trainer_hands_its_model_to_the_next(tmp_path):
    saved_model(tmp_path)
    check(_one_after_another, tmp_path, {"dp": 2}, mw.Plan(zero=3), breaks=True)


def _losses(run):
    result = _sft(run)
    norms = [entry["grad_norm"] for entry in result["history"] if "grad_norm" in entry]
    return [entry["loss"] for entry in result["history"] if "loss" in entry], norms


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sft_in_bf16(dtype, tmp_path):
    saved_model(tmp_path)
    rounding = {"rtol": torch.finfo(torch.bfloat16).eps, "atol": 0}
    options = {"bf16": True, "model_init_kwargs": {"dtype": dtype}}
    check(_losses, tmp_path, {"dp": 2}, mw.Plan(zero=3), tolerance=rounding, **options)


@slow
def test_sft_adds_a_mixtures_balancing_loss(tmp_path):
    saved_model(tmp_path, "mixtral", router_aux_loss_coef=0.5)
    assert "aux_loss" in check(_sft, tmp_path, {"dp": 2})["history"][0]


def _dpo(run, lora=False):
    trainer = run.trainer(trl.DPOTrainer)(
        str(run.folder / "base"),
        args=run.args(trl.DPOConfig, eval_strategy="epoch", pad_to_multiple_of=None, beta=1.0),
        train_dataset=texts(9, "prompt", "chosen", "rejected"),
        eval_dataset=texts(3, "prompt", "chosen", "rejected", seed=1),
        peft_config=peft.LoraConfig(**LORA) if lora else None,
    )
    trainer.train()
    if run.plan and trainer.ref_model is not None:
        assert held_share(trainer.ref_model) < 0.7
    result = outcome(trainer)
    if not lora:  # at first the two models are one, and rounding decides which answer wins
        del result["history"][0]["rewards/accuracies"]
    return result


@pytest.mark.parametrize(
    ("axes", "plan", "lora", "options"),
    [
        pytest.param({"dp": 2}, mw.Plan(zero=3), False, {}, marks=slow),
        pytest.param({"tp": 2}, None, True, {"use_weighting": True}, marks=slow),
        pytest.param({"pp": 2}, mw.Plan(microbatches=2), False, {}, marks=slow),
        ({"dp": 2}, mw.Plan(zero=1), False, {"precompute_ref_log_probs": True}),
    ],
    ids=short_id,
)
def test_dpo_has_a_graph_break_and_says_so_once(axes, plan, lora, options, tmp_path):
    saved_model(tmp_path, layers=axes.get("pp", 1))
    check(partial(_dpo, lora=lora), tmp_path, axes, plan, breaks=True, **options)


def _reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def _grpo(run, name="GRPO", lora=False):
    args = run.args(
        getattr(trl, f"{name}Config"),
        num_generations=2,
        max_completion_length=3,
        gradient_accumulation_steps=2,
        beta=0.1,
        top_k=3,
        **({"scale_rewards": "batch"} if name == "GRPO" else {}),
    )
    model = str(run.folder / "base")
    trainer = run.trainer(getattr(trl, f"{name}Trainer"))(
        model,
        _reward,
        args,
        train_dataset=texts(8, "prompt"),
        peft_config=peft.LoraConfig(**LORA) if lora else None,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "generate .* eager path")
        trainer.train()
    return outcome(trainer)


@slow
@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=short_id)
def test_grpo_samples_and_learns_as_one_process(axes, tmp_path):
    saved_model(tmp_path)
    check(_grpo, tmp_path, axes, breaks=True)


@slow
def test_rloo_samples_from_its_adapters(tmp_path):
    saved_model(tmp_path)
    script = partial(_grpo, name="RLOO", lora=True)
    check(script, tmp_path, {"dp": 2}, mw.Plan(zero=3), breaks=True)


OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _head(axes, classes):
    model = zoo.build("gemma2", final_logit_softcapping=0.7, unpadded_vocab_size=classes)
    trl.trainer.utils.add_fused_lm_head(model, temperature=0.8, outputs=OUTPUTS)
    batch = zoo.batch("gemma2")
    batch["labels"][:, 1] = model(batch["input_ids"]).logits[:, 0].argmax(-1)
    batch["labels"].clamp_(max=classes and classes - 1, min=-100)
    if axes:
        shard_trl_head(model)
        mw.parallelize(model, None, mw.Mesh(**axes), example=batch)
    output = model(**batch, fused_lm_head=True)
    (output.loss + output.entropy.mean()).backward()
    assert axes != {"dp": 2} or len(output.log_probs.local()) < 5
    return whole([[output[name] for name in OUTPUTS], model.lm_head.weight.grad])


@pytest.mark.parametrize("classes", [None, pytest.param(47, marks=slow)])
@pytest.mark.parametrize("axis", ["dp", pytest.param("tp", marks=slow)])
def test_the_divided_head_equals_trls(axis, classes):
    expected = _head(None, classes)
    for actual in run_ranks(2, _head, {axis: 2}, classes):
        torch.testing.assert_close(actual, expected, **TOLERANCE)


def _distills(run):
    """The constructor prepares the teacher before it can make a loader."""
    args = run.args(trl.DistillationConfig, max_completion_length=3, top_k=3)
    trainer = run.trainer(trl.DistillationTrainer)(
        str(run.folder / "base"), tiny(seed=1), args, train_dataset=texts(4, "prompt")
    )
    trainer.train()
    return outcome(trainer)


@slow
def test_distillation_shards_its_teacher(tmp_path):
    saved_model(tmp_path)
    check(_distills, tmp_path, {"tp": 2}, breaks=True)


def _divergence(axes, count):
    torch.manual_seed(0)
    shapes = [(count, 6), (11, 6), (11,), (count, 4), (11, 4)]
    tensors = [torch.randn(shape) for shape in shapes]
    if axes:
        tensors = [mw.shard(each, mw.Mesh(**axes), {"dp": mw.Shard(0)}) for each in tensors]
    student = [each.requires_grad_() for each in tensors[:3]]
    module = importlib.import_module("trl.trainer.distillation_trainer")
    with sharding_trl_divergence() if axes else contextlib.nullcontext():
        results = module.ChunkedDivergenceFunction.apply(
            *tensors, None, 0.5, 1, 1, None, 1, None, 9
        )
    results[0].square().sum().backward()
    assert not axes or len(results[0].local()) <= -(-count // world_of(axes))
    return whole([results, [each.grad for each in student]])


@pytest.mark.parametrize(
    ("axes", "count"), [({"dp": 2}, 5), pytest.param({"dp": 2, "tp": 2}, 3, marks=slow)]
)
def test_each_rank_has_the_divergence_of_its_own_tokens(axes, count):
    for actual in run_ranks(world_of(axes), _divergence, axes, count):
        torch.testing.assert_close(actual, _divergence(None, count), **TOLERANCE)
