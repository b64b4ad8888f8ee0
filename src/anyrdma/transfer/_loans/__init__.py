"""Lending arrays and reading them, and the registered memory that both take."""
