"""Recognises nests in which loaded values decide where a store goes, or how long a loop is."""
