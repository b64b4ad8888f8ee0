"""What keeps a fabric running: its runtime, its open providers and their pumps."""
