"""Views, the overlap of arrays, and the layout of their elements."""
