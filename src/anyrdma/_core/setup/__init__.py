"""The ways to set up a connection: connecting, listening and swapping endpoints."""
