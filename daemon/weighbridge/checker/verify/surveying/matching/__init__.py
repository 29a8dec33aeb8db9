"""Holds a live weight against the reference's entries: by its bytes, by its values, or through its loader's rewrite."""
