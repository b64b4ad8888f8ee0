"""The randomized test of transfers. The suite runs it briefly, and the soak at length."""
