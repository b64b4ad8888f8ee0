"""The messages that two agents exchange, and the stream that carries them."""
