"""Arrays as a reader sees them: what it selects, and how they fit their destinations."""
