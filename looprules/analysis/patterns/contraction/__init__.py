"""Recognises matrix products and their kin, with the types that tensor cores can take."""
