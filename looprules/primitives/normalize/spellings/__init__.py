"""Other ways to write a nest, which `as_blocks.py` tries where rules would not know it as it stands."""
