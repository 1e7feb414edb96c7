"""What a rule is, and the driver that applies a list of them."""
