"""What users train with: `parallelize`, `TrainStep` and `shard_loader`."""
