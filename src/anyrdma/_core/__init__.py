"""The scope, the completion pump, connections, and the ways to set one up."""
