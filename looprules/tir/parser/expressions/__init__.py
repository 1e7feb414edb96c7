"""The Python expressions of a script, and what each `T.` name means in them."""
