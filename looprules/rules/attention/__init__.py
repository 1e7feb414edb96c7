"""Chains of a product, stages over its rows, and perhaps a second product: match, derive, plan, schedule."""
