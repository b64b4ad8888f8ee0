"""Values, errors and the provider interface: what every other layer shares."""
