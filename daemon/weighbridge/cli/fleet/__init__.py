"""The commands that show the fleet, and keep it right."""
