"""What rounding and integer overflow allow."""
