"""Where weights go: tensor cuts, the pipeline's split, and ZeRO's storage."""
