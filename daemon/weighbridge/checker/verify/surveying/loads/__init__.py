"""What a rank notes while its engine loads weights."""
