"""Python that saves a generator's state and goes back to it, between random ops."""

import contextlib
import random

import pytest
import torch
from torch import nn

import meshwright as mw
from oracle import TOLERANCE, Setting, sgd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BATCHES = list(torch.randn(4, 5, 4, generator=torch.Generator().manual_seed(0)))
STATIC = Setting({"dp": 1}, mode="static")
DRAWS = {
    "few": lambda: torch.rand(4),
    "many": lambda: torch.randn(5, 4),
    "beta": lambda: torch.distributions.Beta(0.4, 0.4).sample(),
}


class Noisy(nn.Module):
    """Its forward follows a script. It also returns a hidden state."""

    def __init__(self, script):
        super().__init__()
        self.first, self.second, self.script = nn.Linear(4, 4), nn.Linear(4, 4), script.split()

    def forward(self, x):
        hidden = self.first(x).tanh()
        y, states = hidden, []
        with contextlib.ExitStack() as forks:
            for word in self.script:
                if word in DRAWS:
                    y = (y * DRAWS[word]() + 1).sin()
                elif word == "save":
                    states.append(torch.get_rng_state())
                elif word.isdigit():
                    torch.set_rng_state(states[int(word)])
                elif word == "fork":
                    forks.enter_context(torch.random.fork_rng([]))
                elif word == "join":
                    forks.close()
                elif word == "read":
                    y = y + y.sum().item() / 100
                elif word == "raise":
                    raise KeyError
        return self.second(y), hidden


def history(setting, script, hooks=False):
    def loss_fn(model, x):
        if hooks:  # a break, so that the model is a segment whose backward needs an eager replay
            model.first.bias.sum().item()
        output, hidden = model(x)
        if hooks:
            hidden.register_hook(lambda grad: grad / 2)
        return output.square().mean()

    torch.manual_seed(0)
    model, results = Noisy(script), []
    train = setting.prepare(model, sgd(model), None, loss_fn)
    for batch in BATCHES:
        with contextlib.suppress(KeyError):
            results.append(train(batch))
    return results, torch.rand(3)


@pytest.mark.parametrize(
    ("script", "hooks"),
    [
        ("fork few join many", False),
        ("fork few join many few read many", False),
        ("save few save 0 many 1 few", False),
        ("fork few join many raise", False),
        ("beta fork many join few read", False),
        ("fork few join few", True),
        ("few fork many join", False),
        ("few fork many read join few", False),
    ],
)
def test_draws_after_a_rewind_are_pytorchs(script, hooks):
    actual = history(STATIC, script, hooks)
    torch.testing.assert_close(actual, history(Setting(), script, hooks), **TOLERANCE)


def test_another_draw_in_a_step_with_an_autograd_function_is_refused_and_runs_eagerly():
    script = "fork few join beta"
    with pytest.raises(mw.MeshwrightError, match=r"(?s)draws something else.*static=False"):
        history(STATIC, script)
    actual = history(Setting({"dp": 1}, mode="eager"), script)
    torch.testing.assert_close(actual, history(Setting(), script), **TOLERANCE)


def random_script(draw):
    """Each draw is followed by a save, and may be preceded by a return to an earlier one."""
    words = ["save"]
    for count in range(1, draw.randint(4, 7)):
        words += draw.choice([[], [], [str(draw.randrange(count))], ["read"]])
        words += [draw.choice(["few", "many"]), "save"]
    return " ".join([*words, str(draw.randrange(count + 1))])


@pytest.mark.parametrize("seed", range(8))
def test_any_tree_of_draws(seed):
    script = random_script(random.Random(seed))
    torch.testing.assert_close(history(STATIC, script), history(Setting(), script), **TOLERANCE)
