"""Teach a preference with TRL's DPOTrainer and LoRA, with each layer cut over all ranks.

meshwright run -n 2 examples/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct runs/dpo
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

import meshwright as mw

model, output = sys.argv[1:]
capitals = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
rows = [
    {"prompt": f"The capital of {country} is", "chosen": f" {city}.", "rejected": " a big city."}
    for country, city in capitals.items()
]
has_gpu = torch.cuda.is_available()
config = DPOConfig(
    output,
    per_device_train_batch_size=4,
    max_steps=4,
    learning_rate=1e-3,
    logging_steps=1,
    pad_to_multiple_of=16,
    use_cpu=not has_gpu,
    bf16=has_gpu,
)

# The one changed line. It was: trainer = DPOTrainer(
trainer = mw.trainer(DPOTrainer, mw.Mesh(tp=-1))(
    model=model, args=config, train_dataset=Dataset.from_list(rows), peft_config=LoraConfig()
)
trainer.train()
trainer.save_model()
