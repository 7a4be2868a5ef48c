"""The hooks that run a parallelized model in an ordinary loop."""
