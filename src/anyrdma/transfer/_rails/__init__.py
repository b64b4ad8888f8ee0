"""The NICs of an agent, and the connections between them and those of a peer."""
