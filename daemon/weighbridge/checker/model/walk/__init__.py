"""Finds the tensors that an engine's models reach, and sorts them into those to check and those left out."""
