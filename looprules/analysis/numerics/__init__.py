"""What rounding and integer overflow allow. Read `float_terms` before `repair`."""
