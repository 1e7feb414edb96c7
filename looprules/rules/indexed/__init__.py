"""What the rules for scatters and segments share."""
