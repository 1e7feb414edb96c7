"""Recognises chains of reductions that one pass can compute, as online softmax does.

Start at `match_follower`. `match_online` reads one that was written by hand, and `hidden_steps` lets it skip tiles.
"""
