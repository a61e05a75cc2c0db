"""The primitives, and the views and writes on which all else stands: each whole in one place."""
