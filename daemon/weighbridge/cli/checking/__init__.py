"""The commands that check an engine, and how their results are shown."""
