"""transformers' Trainer, TRL and accelerate on a mesh. Each sees one process with one device."""
