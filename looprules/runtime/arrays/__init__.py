"""Arrays of any library. Start at `view`; `layouts` serves those that are not dense, and `allocation` makes more."""
