"""TransformerEngine's module interfaces, in terms of masks and shardings."""
