"""Primitives that let threads share a recurrence: scans, running moments and top-k selection."""
