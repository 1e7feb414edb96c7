"""Recognises top-k selection by running its loops on symbols, whichever way they are written."""
