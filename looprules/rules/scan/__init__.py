"""Recurrences along a row: scans that threads share, and serial loops with their state in registers."""
