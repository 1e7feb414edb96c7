"""Passes that lay out registers and shared memory."""
