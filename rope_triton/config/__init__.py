"""Reads a model's rotation from its config, without importing transformers."""

from rope_triton.config.heads import head_counts
from rope_triton.config.keywords import rope_keywords
from rope_triton.config.source import load

__all__ = ["head_counts", "load", "rope_keywords"]
