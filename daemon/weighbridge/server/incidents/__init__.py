"""What checks have shown of each engine: its standing, and the incidents that failures open."""
