"""From a model to a graph: the IR, its recorder, guards, verifier and printer."""
