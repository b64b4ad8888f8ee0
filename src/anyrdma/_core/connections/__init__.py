"""Queue pairs, and the work that is posted to them."""
