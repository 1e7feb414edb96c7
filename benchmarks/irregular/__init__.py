"""Scans, top-k, scatters and loaded bounds with default settings, beside PyTorch eager and torch.compile."""
