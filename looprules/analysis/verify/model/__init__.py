"""A function as the verifier sees it, and the search for counterexamples."""
