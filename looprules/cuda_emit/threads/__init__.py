"""Passes that map loops to a launch's threads and synchronise them."""
