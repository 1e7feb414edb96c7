"""Where the hardware's approximations cannot be told from the exact functions."""
