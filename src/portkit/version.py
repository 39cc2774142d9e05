"""States portkit's version. The package's metadata is made from this line."""

__version__ = "0.2.0"
