"""A parallelized model in an ordinary training loop."""

import pytest
import torch
from torch.utils.data import DataLoader

import meshwright as mw
import oracle
import zoo
from covering import covering
from oracle import Setting, check_script, check_zoo, short_id

slow = pytest.mark.slow
TP3, DP_TP = {"tp": 3}, {"dp": 2, "tp": 2}
DROPOUT = {"attn_pdrop": 0.2, "resid_pdrop": 0.2, "embd_pdrop": 0.2}
QUICK = ["llama", "bert", "mixtral"]
OTHERS = ["resnet", "qwen2", "gemma2", "gpt2", "t5", "vit", "lora"]
MODES = [(TP3, "loop"), (DP_TP, "eager")]


@pytest.mark.parametrize(
    ("name", "axes", "mode"),
    [
        *covering(QUICK, MODES, slow=1),
        pytest.param("whisper", {"tp": 2}, "eager", marks=slow),
        *(pytest.param(*case.values, marks=slow) for case in covering(OTHERS, MODES)),
    ],
    ids=short_id,
)
def test_models_match_plain_pytorch_eagerly(name, axes, mode):
    shares = check_zoo(name, axes, mode=mode)
    assert name == "resnet" or max(shares) < 0.85


def _accumulate(setting):
    model = zoo.build("llama", num_hidden_layers=1)
    optimizer = oracle.sgd(model)
    setting.prepare(model, optimizer, zoo.batch("llama"))
    norms = []
    for passes in (3, 1, 2):
        for seed in range(passes):
            (model(**zoo.batch("llama", seed, rows=5 - 2 * seed)).loss / passes).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad(set_to_none=passes != 3)
    return norms, dict(model.state_dict())


@pytest.mark.parametrize(
    ("axes", "plan"),
    [
        *[({"dp": 2 + level % 2}, mw.Plan(zero=level)) for level in range(4)],
        pytest.param(DP_TP, mw.Plan(zero=2, sequence=True), marks=slow),
        pytest.param({"dp": 2, "pp": 2}, mw.Plan(zero=3), marks=slow),
    ],
    ids=short_id,
)
def test_three_then_one_then_two_backward_passes_a_step(axes, plan):
    check_script(_accumulate, axes, plan)


def _autocast(setting):
    model, batch = zoo.build("llama", num_hidden_layers=1), zoo.batch("llama")
    setting.prepare(model, None, batch)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(**batch)
    output.loss.backward()
    assert output.logits.dtype == torch.bfloat16
    return output.loss, [parameter.grad for parameter in model.parameters()]


def test_autocast():
    check_script(_autocast, DP_TP, rtol=0.05, atol=0.01)


def _infer(setting):
    model, batch = zoo.build("llama").eval(), zoo.batch("llama", rows=3, padded=False)
    setting.prepare(model, None, batch)
    with torch.no_grad():
        output = model(**batch)
    assert type(output.loss) is torch.Tensor and not output.logits.requires_grad
    with torch.inference_mode():
        inferred = model(batch["input_ids"]).logits
    prompt = batch["input_ids"]
    mask = (torch.arange(7) >= torch.tensor([[0], [2], [3]])).long()
    greedy = model.generate(prompt, attention_mask=mask, max_new_tokens=3, do_sample=False)
    beams = model.generate(prompt, attention_mask=mask, max_new_tokens=2, num_beams=2)
    return output.loss, output.logits, inferred, greedy, beams


@pytest.mark.parametrize(
    ("axes", "plan"),
    [
        ({"tp": 2}, None),
        pytest.param(DP_TP, None, marks=slow),
        ({"pp": 2}, None),
        pytest.param({"dp": 2}, mw.Plan(zero=3), marks=slow),
    ],
    ids=short_id,
)
def test_no_grad_and_generate(axes, plan):
    check_script(_infer, axes, plan)


def _reload(setting):
    model, batch = zoo.build("llama", num_hidden_layers=1), zoo.batch("llama")
    other = {name: weight * 0.5 for name, weight in model.state_dict().items()}
    train = setting.prepare(model, oracle.sgd(model), batch)
    kept = {name: weight.clone() for name, weight in model.state_dict().items()}
    history = [train(batch)]
    for state in (other, kept):  # plain tensors, and then sharded ones
        model.load_state_dict(state)
        history.append(train(batch))
    return history, dict(model.state_dict())


@pytest.mark.parametrize(("axes", "mode"), [(DP_TP, "loop"), ({"dp": 2}, "static")], ids=short_id)
def test_state_dict_and_load_state_dict(axes, mode):
    check_script(_reload, axes, mw.Plan(zero=1), mode)


def _with_dropout(setting, checkpointing=None):
    model, batch = zoo.build("gpt2", **DROPOUT), zoo.batch("gpt2")
    if checkpointing is not None and setting.axes != {"dp": 1}:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    train = setting.prepare(model, oracle.sgd(model), batch)
    return [train(batch) for _ in range(2)], dict(model.state_dict())


@pytest.mark.parametrize(
    ("axes", "plan", "mode", "checkpointing"),
    [
        ({"dp": 1}, None, "static", None),
        (TP3, mw.Plan(sequence=True), "loop", None),
        pytest.param(
            {"tp": 2}, mw.Plan(sequence=True, microbatches=2), "static", "non-reentrant", marks=slow
        ),
        ({"pp": 2}, mw.Plan(microbatches=3, recompute="transformer.h"), "static", None),
        ({"pp": 2}, None, "eager", None),
        ({"dp": 2}, mw.Plan(zero=3, recompute="transformer.h.*"), "loop", None),
        pytest.param({"tp": 2}, None, "loop", "non-reentrant", marks=slow),
        pytest.param({"dp": 2}, mw.Plan(zero=3), "loop", "reentrant", marks=slow),
        ({"dp": 2}, mw.Plan(microbatches=2), "static", "reentrant"),
        pytest.param(DP_TP, mw.Plan(sequence=True, microbatches=2), "static", None, marks=slow),
        pytest.param(DP_TP, mw.Plan(zero=3), "loop", "reentrant", marks=slow),
        pytest.param({"pp": 2}, mw.Plan(microbatches=2), "static", "reentrant", marks=slow),
        pytest.param({"pp": 2}, None, "loop", "reentrant", marks=slow),
        pytest.param({"pp": 2}, mw.Plan(microbatches=2), "static", "non-reentrant", marks=slow),
    ],
    ids=short_id,
)
def test_dropout_masks_are_those_of_an_eager_mesh_of_one(axes, plan, mode, checkpointing):
    alone = Setting({"dp": 1})
    history, _ = check_script(_with_dropout, axes, plan, mode, [checkpointing], alone)
    undropped = zoo.build("gpt2")(**zoo.batch("gpt2")).loss.item()
    assert abs(history[0][0] - undropped) > 1e-3


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.loaded = zoo.batch("llama", rows=11), 0

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.loaded += 1
        return {name: tensor[index] for name, tensor in self.rows.items()}


def _load_own_rows(setting):
    model, rows = zoo.build("llama", num_hidden_layers=1), Rows()
    order = torch.Generator().manual_seed(3)
    loader = DataLoader(rows, batch_size=5, shuffle=True, generator=order)
    train = setting.prepare(model, oracle.sgd(model), zoo.batch("llama"))
    if setting.axes:
        loader = mw.shard_loader(loader, mw.Mesh(**setting.axes))
    history = [train(batch) for batch in loader]  # the last batch has one row
    assert len(loader) == 3 and (rows.loaded <= 7 or not setting.axes)
    return history, dict(model.state_dict())


@pytest.mark.parametrize(
    ("axes", "plan", "mode"),
    [
        ({"dp": 3}, None, "loop"),
        pytest.param(DP_TP, None, "eager", marks=slow),
        pytest.param({"dp": 2, "pp": 2}, mw.Plan(microbatches=2), "static", marks=slow),
        ({"dp": 2}, mw.Plan(microbatches=2), "static"),
    ],
    ids=short_id,
)
def test_shard_loader_loads_only_each_ranks_rows(axes, plan, mode):
    check_script(_load_own_rows, axes, plan, mode)


def test_an_eager_step_warns_that_it_ignores_microbatches():
    model, _ = mw.parallelize(torch.nn.Linear(2, 1), None, mw.Mesh(dp=1), mw.Plan(microbatches=2))
    with pytest.warns(UserWarning, match="not 2 microbatches"):
        mw.TrainStep(model, None, static=False)


def wide_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(200, 300), torch.nn.Linear(300, 200, bias=False))


def mean_square(model, x):
    return model(x).square().mean()


def test_matmuls_that_are_large_enough_for_onednn():
    batches = [torch.randn(3, 130, 200, generator=torch.Generator().manual_seed(0))] * 2
    oracle.check_model(wide_layers, batches, {"dp": 2}, mode="loop", loss_fn=mean_square)
