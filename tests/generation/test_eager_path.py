"""What a static program could get wrong is noticed, and runs eagerly after one warning."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import transformers
from generation_support import (
    build,
    compare,
    compare_fast,
    pair,
    parallelized,
    prompts,
    sharpened,
    watching,
)
from transformers.models.llama import modeling_llama

import meshwright as mw
import zoo
from meshwright.comm import world
from ranks import run_ranks

slow = pytest.mark.slow
DP = {"dp": 2}


def _options():
    plain, model = pair("llama", DP, mw.Plan(zero=3), num_hidden_layers=1)
    for settings, reason in (
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "use_cache"),
        ({"cache_implementation": "static"}, "StaticCache"),
    ):
        compare(plain, model, prompts(), max_new_tokens=3, **settings).assert_says(reason)
    assert not compare(plain, model, prompts(), max_new_tokens=2, num_beams=2).reasons


@pytest.mark.slow
def test_other_searches_and_caches_are_eager_and_say_so_once():
    run_ranks(2, _options)


def _hook():
    plain, model = pair("llama", DP, num_hidden_layers=1)
    compare_fast(plain, model, prompts(2, copies=2), max_new_tokens=3)
    for each in (plain, model):
        calls = itertools.count()
        flip = lambda module, args, out, calls=calls: -out if next(calls) > 4 else out
        each.model.norm.register_forward_hook(flip)
    compare(plain, model, prompts(2, copies=2)).assert_says("model.norm has a hook")


def _patch():
    plain, model = pair("llama", DP, num_hidden_layers=1)
    calls, stock = [], modeling_llama.rotate_half

    def rotate(x):
        calls.append(None)
        return -stock(x) if len(calls) > 9 else stock(x)

    with mock.patch.object(modeling_llama, "rotate_half", rotate):
        path = compare(plain, model, prompts(), options=lambda _: calls.clear() or {})
    path.assert_says("rotate")
    assert len(calls) == 20


def test_the_users_code_in_forward_runs_for_every_token():
    run_ranks(2, _hook)
    run_ranks(2, _patch)


def _dropout(axes):
    model = parallelized(build("lora", attention_dropout=0.5).train(), axes)
    torch.manual_seed(0)
    with watching() as path:
        tokens = model.generate(**prompts(2, copies=2), max_new_tokens=6, do_sample=False)
    path.assert_says("dropout")
    assert not path.program_rows and not tokens[0].equal(tokens[1])
    return tokens


@slow
def test_dropout_is_drawn_for_each_row_and_alike_on_every_mesh():
    assert run_ranks(2, _dropout, DP)[0].equal(run_ranks(2, _dropout, {"tp": 2})[0])


def _rope(kind):
    parameters = {"rope_type": kind, "rope_theta": 100.0, "factor": 8.0}
    if kind == "longrope":
        parameters |= {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
        parameters |= {"original_max_position_embeddings": 12}
    positions = 12 if kind == "dynamic" else 96
    plain, model = pair("llama", DP, rope_parameters=parameters, max_position_embeddings=positions)
    settings = {"max_new_tokens": 24, "do_sample": True, "eos_token_id": list(range(3, 9))}
    path = compare(plain, model, prompts(6), **settings)
    assert set(path.program_rows) == {6}  # the longest row decides the scale of all
    if kind == "dynamic":
        path.assert_says("LlamaRotaryEmbedding changes")
    else:
        assert not path.reasons
    compare(plain, model, prompts(6), **settings)


@slow
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_scaling_follows_the_length(kind):
    run_ranks(2, _rope, kind)


def _windows():
    """GPT-Neo takes the keys' length for the query's position, and Llama's mask has no window."""
    config = transformers.GPTNeoConfig(
        vocab_size=zoo.VOCABULARY, hidden_size=32, num_layers=1, num_heads=4, window_size=60,
        attention_types=[[["local"], 1]], initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(0)
    for plain in (
        sharpened(transformers.GPTNeoForCausalLM(config)),
        build("llama", sliding_window=10),
    ):
        inputs = {"input_ids": zoo.batch("llama", padded=False)["input_ids"]}
        path = compare(plain, parallelized(copy.deepcopy(plain), DP), inputs)
        path.assert_says("other logits")


@slow
def test_a_model_that_differs_on_a_fixed_cache_is_caught_before_its_token_is_used():
    run_ranks(2, _windows)


class _Meddler(transformers.generation.BaseStreamer):
    """Changes the model after the fourth token."""

    def __init__(self, change):
        self.change, self.seen = change, []

    def put(self, tokens):
        self.seen.append(tokens.tolist())
        if len(self.seen) == 5:
            self.change()

    def end(self):
        self.seen.append("end")


def _callbacks():
    plain, model = pair("lora", DP, mw.Plan(zero=3), num_hidden_layers=1)
    streamers = []

    def meddling(change):
        def options(each):
            streamers.append(_Meddler(lambda: change(each)))
            return {"streamer": streamers[-1]}

        return options

    switch = meddling(lambda each: each.base_model.disable_adapter_layers())
    compare_fast(plain, model, prompts(2), options=switch)
    assert streamers[0].seen == streamers[1].seen
    negate = meddling(lambda each: each.base_model.model.model.norm.weight.neg_())
    compare(plain, model, prompts(2), options=negate).assert_says("a weight has changed")


@slow
def test_a_streamer_sees_each_token_and_may_change_the_model():
    run_ranks(2, _callbacks)


def _processors():
    plain, model = pair("llama", {"tp": 2}, num_hidden_layers=1)
    mix = lambda ids, scores: scores + scores.roll(1, 0)
    stop = lambda ids, scores: ids[:, -1] % 5 == 0
    settings = {"stopping_criteria": [stop], "eos_token_id": 2, "max_new_tokens": 20}
    compare_fast(plain, model, prompts(), logits_processor=[mix], **settings)
    compare_fast(
        plain, model, prompts(), repetition_penalty=3.0, no_repeat_ngram_size=2, **settings
    )
    # A progress bar may be on one rank alone.
    own = [lambda ids, scores: scores] if world.rank() else []
    compare_fast(plain, model, prompts(), logits_processor=own, do_sample=True)
    compare_fast(plain, model, prompts(1), guidance_scale=2.0)
    clock = transformers.MaxTimeCriteria(1000.0 * world.rank())
    assert model.generate(**prompts(), stopping_criteria=[clock], max_new_tokens=9).shape == (5, 8)
    settings = {"eos_token_id": list(range(3, 14)), "min_length": 11, "max_new_tokens": 30}
    compare_fast(plain, model, prompts(), do_sample=True, repetition_penalty=1.7, **settings)
    with torch.inference_mode():
        compare_fast(plain, model, prompts(1), do_sample=True, num_return_sequences=5, top_p=0.9)
    embeddings = plain.model.embed_tokens(prompts()["input_ids"]).detach()
    compare_fast(plain, model, {"inputs_embeds": embeddings})


@slow
def test_processors_and_criteria_decide():
    run_ranks(2, _processors)


def _time_limits():
    model = parallelized(build("llama", num_hidden_layers=1), DP)
    clocks = [transformers.MaxTimeCriteria(0.0)] if world.rank() else []
    for settings in ({}, {"use_cache": False}, {"num_beams": 2}):
        with watching():
            tokens = model.generate(
                **prompts(), stopping_criteria=clocks, max_length=20, **settings
            )
        assert tokens.shape == (5, 8)


@slow
def test_one_ranks_time_limit_stops_all_on_every_path():
    run_ranks(2, _time_limits)


def _errors():
    model = parallelized(build("llama", num_hidden_layers=1), DP)
    with pytest.raises(mw.MeshwrightError, match="generate's temperature"):
        model.generate(**prompts(), do_sample=True, temperature=2.0 + world.rank(), max_length=9)
    by_rank = lambda ids, scores: scores.roll(world.rank(), 1)
    with pytest.raises(mw.MeshwrightError, match="disagree on the batch"):
        model.generate(**prompts(), logits_processor=[by_rank], max_new_tokens=4)
    with pytest.raises(RuntimeError, match="probability tensor"):
        model.generate(**prompts(1), do_sample=True, suppress_tokens=range(53), max_new_tokens=2)
    with pytest.raises(ValueError, match="vocabulary size"):  # rank 1 has no row
        model.generate(**prompts(1), bad_words_ids=[[999]], max_new_tokens=2)


@slow
def test_bad_calls_raise_on_every_rank():
    run_ranks(2, _errors)
