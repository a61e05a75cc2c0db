"""The form of a graph: values, nodes and blocks, and what can be read off them."""
