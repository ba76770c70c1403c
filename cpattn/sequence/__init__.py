"""Masks and layouts: what each token sees, and which rank holds it."""
