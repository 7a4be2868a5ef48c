"""A resumed trainer goes on with its own run's weights, optimizer, schedule and rows."""

import shutil

import peft
import pytest
import torch
import transformers
from trainer_support import Run, outcome, rows, tiny
from transformers import Trainer

import meshwright as mw
from oracle import TOLERANCE

ADAM = {"optim": "adamw_torch", "adam_epsilon": 0.01, "learning_rate": 0.01}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def _train(folder, is_stock=False, resume=None, seed=0, batch=4, model=None, **options):
    run = Run(folder, None if is_stock else {"dp": 1}, batch=batch)
    args = run.args(**{"output_dir": str(folder), **ADAM, **SAVING, **options})
    data = {"train_dataset": rows(15), "eval_dataset": rows(3, seed=1)}
    cls = Trainer if is_stock else mw.trainer(Trainer, mw.Mesh(dp=1), static=False)
    trainer = cls(model or tiny(seed), args, **data)
    trainer.train(resume if resume in (None, True) else str(resume))
    assert is_stock or trainer._static_loss is None
    return outcome(trainer)["weights"]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder / "checkpoint-2", _train(folder, is_stock=True)


@pytest.mark.slow
def test_an_optimizer_that_is_stored_by_names_goes_on_and_shards_are_refused(stock, tmp_path):
    checkpoint = shutil.copytree(stock[0], tmp_path / "checkpoint")
    state, model = torch.load(checkpoint / "optimizer.pt"), tiny()
    names = sorted(dict(model.named_parameters()), key=lambda name: "norm" in name)
    state["state"] = {names[at]: entry for at, entry in state["state"].items()}
    for group in state["param_groups"]:
        group["params"] = [names[at] for at in reversed(group["params"])]
    torch.save(state, checkpoint / "optimizer.bin")
    (checkpoint / "optimizer.pt").unlink()
    torch.testing.assert_close(_train(tmp_path, resume=checkpoint), stock[1], **TOLERANCE)
    (checkpoint / "optimizer.bin").rename(checkpoint / "optimizer_0")
    with pytest.raises(mw.MeshwrightError, match="shards of FSDP and DeepSpeed"):
        _train(tmp_path, resume=checkpoint)


@pytest.mark.slow
def test_a_stock_checkpoint_needs_as_many_rows_an_update(stock, tmp_path):
    for batch, steps in [(2, 1), (8, 1), (4, 2), (6, 1)]:
        with pytest.raises(mw.MeshwrightError, match="skip the wrong ones"):
            _train(tmp_path, resume=stock[0], batch=batch, gradient_accumulation_steps=steps)
    resumed = _train(tmp_path, resume=stock[0], batch=2, gradient_accumulation_steps=2)
    torch.testing.assert_close(resumed, stock[1], **TOLERANCE)


@pytest.mark.slow
def test_runs_in_one_folder_do_not_mix(stock, tmp_path):
    checkpoint = tmp_path / "checkpoint-2"
    unbroken = _train(tmp_path, seed=1)
    bare = shutil.copytree(checkpoint, tmp_path / "bare/checkpoint-2")
    (bare / "training_args.bin").write_bytes(b"another run's")
    with pytest.raises(mw.MeshwrightError, match="Delete optimizer-is-in-meshwright"):
        _train(bare.parent, resume=bare)
    shutil.rmtree(bare / "optimizer-is-in-meshwright")
    (bare / "scheduler.pt").unlink()  # now it has only what every release has written
    torch.testing.assert_close(_train(bare.parent, resume=bare), unbroken, **TOLERANCE)
    with pytest.raises(FileNotFoundError, match="optimizer.pt"):
        _train(tmp_path, is_stock=True, resume=checkpoint)
    _train(tmp_path, is_stock=True)
    torch.testing.assert_close(_train(tmp_path, resume=checkpoint), stock[1], **TOLERANCE)
    best = {"save_only_model": True, "load_best_model_at_end": True}
    best |= {"eval_strategy": "steps", "eval_steps": 2, "seed": 2}
    expected = _train(tmp_path / "alone", is_stock=True, **best)
    torch.testing.assert_close(_train(tmp_path, **best), expected, **TOLERANCE)
    assert not list(checkpoint.glob("optimizer*"))


@pytest.mark.slow
def test_the_best_prompt_encoder_is_loaded_at_the_end(tmp_path):
    config = peft.PromptEncoderConfig(
        num_virtual_tokens=2, encoder_hidden_size=4, task_type="CAUSAL_LM"
    )
    best = {"save_only_model": True, "load_best_model_at_end": True}
    best |= {"eval_strategy": "steps", "eval_steps": 2, "prediction_loss_only": True}
    weights = _train(tmp_path, model=peft.get_peft_model(tiny(), config), **best)
    mw.load(tmp_path / "checkpoint-2/meshwright", first := peft.get_peft_model(tiny(), config))
    torch.testing.assert_close(weights, dict(first.state_dict()), rtol=0, atol=0)


def test_a_checkpoint_that_was_cut_off_is_named(stock, tmp_path):
    checkpoint = shutil.copytree(stock[0], tmp_path / "checkpoint-2")
    (checkpoint / "trainer_state.json").unlink()
    for resume in (True, checkpoint):
        with pytest.raises(mw.MeshwrightError, match="cut off in its save"):
            _train(tmp_path, resume=resume)


@pytest.mark.slow
def test_a_lora_run_resumes_after_its_base_has_moved(tmp_path):
    def adapted(name):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"]))

    tiny().save_pretrained(tmp_path / "first")
    expected = _train(tmp_path, model=adapted("first"))
    (tmp_path / "first").rename(tmp_path / "second")
    resumed = _train(tmp_path, model=adapted("second"), resume=tmp_path / "checkpoint-2")
    torch.testing.assert_close(resumed, expected, **TOLERANCE)
    arguments = (tmp_path / "checkpoint-4/training_args.bin").read_bytes()
    assert b"TrainingArguments" in arguments and b"one_process" not in arguments
