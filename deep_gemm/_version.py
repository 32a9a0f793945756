"""The release number. A wheel holds a rewritten copy, which adds the git revision that it was built from."""

__version__ = "0.2.0"
