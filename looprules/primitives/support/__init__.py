"""What primitives share: finding statements, refusing, and legality checks."""
