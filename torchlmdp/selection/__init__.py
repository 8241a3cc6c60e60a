"""Statistical tests that choose features and inputs: arrays in, columns out."""
