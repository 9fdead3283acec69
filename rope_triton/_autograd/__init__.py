"""Gradients: the autograd Functions, and the backward pass that they share."""
