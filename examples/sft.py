"""Fine-tune with TRL's SFTTrainer, with the weights sharded over all ranks.

meshwright run -n 2 examples/sft.py HuggingFaceTB/SmolLM2-135M-Instruct runs/sft
"""

import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import meshwright as mw

model, output = sys.argv[1:]
capitals = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
rows = [
    {"prompt": f"What is the capital of {country}?", "completion": f" Arr, that be {city}!"}
    for country, city in capitals.items()
]
has_gpu = torch.cuda.is_available()
config = SFTConfig(
    output,
    per_device_train_batch_size=2,
    max_steps=6,
    learning_rate=2e-4,
    logging_steps=1,
    pad_to_multiple_of=16,
    use_cpu=not has_gpu,
    bf16=has_gpu,
)

# The one changed line. It was: trainer = SFTTrainer(
trainer = mw.trainer(SFTTrainer, mw.Mesh(dp=-1), mw.Plan(zero=3))(
    model=model, args=config, train_dataset=Dataset.from_list(rows)
)
trainer.train()
trainer.save_model()
