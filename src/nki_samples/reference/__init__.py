"""The import path that the attention kernels had in aws-neuron/nki-samples. See docs/migration.md."""
