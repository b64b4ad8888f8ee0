"""Replacing methods of objects that may be compiled, and so cannot be patched themselves."""


class Overridden:
    """Passes for ``original``, also as a key, but for the attributes that it is given."""

    def __init__(self, original, **attributes):
        self.__dict__.update(attributes, original=original)

    def __getattr__(self, name):
        return getattr(self.original, name)

    def __eq__(self, other):
        return other is self or other == self.original

    def __hash__(self):
        return hash(self.original)


def override(patch, owner, name, **attributes):
    """Have ``owner`` see other attributes on its member ``name``."""
    patch.setattr(owner, name, Overridden(getattr(owner, name), **attributes))
