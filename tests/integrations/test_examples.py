"""The scripts in examples/ learn, and leave what they say they do."""

import runpy
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from trainer_support import WORDS, saved_model, tokenizer

import meshwright as mw
from meshwright.cli.main import main
from oracle import TOLERANCE, whole
from ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def _run(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def _losses(name, *arguments):
    history = _run(name, *arguments)["trainer"].state.log_history
    return [entry["loss"] for entry in history if "loss" in entry]


def test_sft(tmp_path):
    for losses in run_ranks(2, _losses, "sft.py", saved_model(tmp_path), tmp_path, timeout=400):
        assert losses[-1] < losses[0]
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.slow
def test_qlora(tmp_path):
    base, out = saved_model(tmp_path, hidden_size=64), tmp_path / "out"
    for losses in run_ranks(2, _losses, "qlora.py", base, out, timeout=400):
        assert losses[-1] < losses[0]
    assert main(["export", str(out), str(tmp_path / "merged"), "--merge"]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert (out / "base_quantization.json").exists() and merged.dtype == torch.float32


@pytest.mark.slow
def test_dpo(tmp_path):
    for losses in run_ranks(2, _losses, "dpo.py", saved_model(tmp_path), tmp_path, timeout=400):
        assert losses[-1] < losses[0]
    peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)


def _accuracy(folder):
    return _run("plain_loop.py", folder)["step"].metrics["accuracy"]


@pytest.mark.slow
def test_plain_loop(tmp_path):
    assert min(run_ranks(2, _accuracy, tmp_path, timeout=400)) > 0.5
    assert (tmp_path / "manifest.json").exists()


def _value(name, variable, *arguments):
    return _run(name, *arguments)[variable]


def saved_llava(folder):
    """With a processor, whose chat template writes one placeholder for each image."""
    words = tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<image>"]})
    template = (
        "{% for turn in messages %}{% for part in turn.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, words, 4, chat_template=template, **options)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(
            vocab_size=len(WORDS) + 1, num_hidden_layers=1, **sizes
        ),
        image_token_id=processor.image_token_id,
        vision_feature_layer=1,
    )
    config.vision_config.num_hidden_layers = 1
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_vision_language_fine_tuning_has_the_losses_of_one_process(tmp_path):
    arguments = "vision_language.py", "losses", saved_llava(tmp_path / "base")
    expected = _value(*arguments, tmp_path / "alone")
    assert expected[-1] < expected[0]
    for losses in run_ranks(2, _value, *arguments, tmp_path / "out", timeout=400):
        assert losses == pytest.approx(expected, abs=1e-4)
    transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    transformers.AutoProcessor.from_pretrained(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["long_context.py", "moe.py", "diffusion.py"])
def test_a_job_on_two_ranks_has_the_losses_of_one(name):
    expected = _value(name, "losses")
    assert expected[-1] < expected[0] - 0.2
    for losses in run_ranks(2, _value, name, "losses", timeout=400):
        assert losses == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_pretraining_on_a_stream_resumes(tmp_path):
    out = tmp_path / "out"
    arguments = ["pretrain.py", saved_model(tmp_path), EXAMPLES.parent / "docs/*.md", out]
    unbroken, _ = run_ranks(2, _losses, *arguments, timeout=400)
    assert unbroken[-1] < unbroken[0]
    shutil.rmtree(out / "checkpoint-20")
    resumed, _ = run_ranks(2, _losses, *arguments, timeout=400)
    assert resumed == pytest.approx(unbroken, abs=1e-4)
    transformers.AutoModelForCausalLM.from_pretrained(out)


def _fit(*arguments):
    fit = runpy.run_path(str(EXAMPLES / "lightning_recipe.py"))["fit"]
    return whole(dict(fit(*arguments).state_dict()))


def _resumed(folder):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        return _fit(folder, 3, mw.Mesh(tp=2)), len(steps)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_resumes_on_another_mesh(tmp_path):
    expected, folder = _fit(tmp_path / "plain", 3), tmp_path / "mesh"
    run_ranks(2, _fit, folder, 2, mw.Mesh(dp=2), mw.Plan(zero=3), timeout=400)
    assert sorted(path.name for path in folder.glob("*.ckpt")) == [
        "epoch=1-step=6.ckpt",
        "last.ckpt",
    ]
    for actual, steps in run_ranks(2, _resumed, folder, timeout=400):
        torch.testing.assert_close(actual, expected, **TOLERANCE)
        assert steps == 3


def _rewards(*arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "generate .* eager path")
        history = _run("grpo.py", *arguments)["trainer"].state.log_history
    return [entry["reward"] for entry in history if "reward" in entry]


@pytest.mark.slow
def test_grpo_raises_smollm2s_reward(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    first, second = run_ranks(2, _rewards, model, tmp_path, timeout=900)
    assert first == second and sum(first[-4:]) / 4 > sum(first[:4]) / 4 + 0.15, first
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
