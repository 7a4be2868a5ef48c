"""The README's first command, as typed, with the real model from the hub."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from cli_support import COMMAND
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[2]
UNSEEN = ["What is the capital of France?", "How do I make tea?"]


@pytest.mark.slow
def test_the_first_command_teaches_a_style(tmp_path):
    text = (ROOT / "README.md").read_text().replace("\\\n", "")
    arguments = shlex.split(re.search("^meshwright (train .*)", text, re.M)[1], comments=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    subprocess.run([*COMMAND, *arguments], cwd=tmp_path, check=True, timeout=2400)
    out = tmp_path / arguments[arguments.index("--out") + 1]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    replies = []
    for question in UNSEEN:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=60, do_sample=False)
        replies.append(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]))
    print(replies)
    assert all(re.fullmatch(r"Ahoy, matey! .* Arr!<\|im_end\|>", reply) for reply in replies)
    assert "Paris" in replies[0]
