"""A call in plain PyTorch. `reference` needs nothing above this layer."""
