"""Passes that lower blocks, and reductions across threads."""
