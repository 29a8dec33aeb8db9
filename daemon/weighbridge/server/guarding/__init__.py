"""What the daemon does by itself: guards, quarantine and repair."""
