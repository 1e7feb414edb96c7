"""Recognises top-k selection by running its loops on symbols, whichever way they are written.

`match` gives a `top_k`. It tries `match_rounds`, with `first_element`, and `match_insertion`, which both run on
`partial_evaluation`.
"""
