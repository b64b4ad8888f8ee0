"""Arrays as a transfer sees them: their specs, where their bytes are, and their pieces."""
