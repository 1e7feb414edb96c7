"""The rules for scatters, segments and groups of rows."""
