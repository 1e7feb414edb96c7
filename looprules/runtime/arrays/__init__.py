"""Arrays of any library. Read `array` and `view`, then `layouts` for those that are not dense, and `allocation`."""
