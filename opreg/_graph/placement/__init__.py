"""`compile(fn, device=...)`: splits a graph between a device and the CPU."""

from opreg._graph.placement.placed import Placed, Residents

__all__ = ["Placed", "Residents"]
