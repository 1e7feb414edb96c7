"""Recurrences along a row.

`rule` and `planner` put a scan through the steps of `rules/rows/`. `serial` takes one whose steps have loops of their
own, and keeps its state in registers.
"""
