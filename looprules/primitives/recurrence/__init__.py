"""Primitives that let threads share a recurrence.

Read `scan_stage`, then `split_scan`. `distribute_scan`, `speculate_scan` and `merge_moments` each give a scan the
associative merge that it lacked. `select_top_k` checks a top-k, and `top_k_nests` writes its new form.
"""
