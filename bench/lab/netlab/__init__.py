"""A network lab: downloads over shaped, delayed and failing paths, in namespaces."""
