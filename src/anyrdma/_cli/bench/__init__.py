"""``anyrdma bench``."""
