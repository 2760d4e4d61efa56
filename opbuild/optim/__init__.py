"""The optimizers, on one shared base."""
