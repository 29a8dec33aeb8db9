"""Rewrites the wrong tensors of a live model, and no others."""
