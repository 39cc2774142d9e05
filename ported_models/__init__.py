"""The built-in ports, one a folder."""
