"""When checks and scrubbing may have the engine's time, and for how long."""
