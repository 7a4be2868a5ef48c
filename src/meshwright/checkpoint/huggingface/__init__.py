"""The folders of transformers and peft: loading them and exporting to them."""
