"""Verifies every weight sync of an RL framework: one module for each of slime, miles, verl and TRL."""

from weighbridge.integrations.errors import SetupError, SyncFailed

__all__ = ["SetupError", "SyncFailed"]
