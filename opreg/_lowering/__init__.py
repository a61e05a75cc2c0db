"""Runs graphs and impls as the ops of a *host*: PyTorch or JAX.

Lowering to a host
------------------
A host has a rule for each primitive, for each layer, and for each built-in op that has no
Composite. It may have one for any other built-in op. `lower` decomposes the rest, and leaves custom
ops as they are, for the host's bridge. A `HostProgram` then calls the rules in order, on whatever
the host passes for arrays and sizes: real ones, fakes or tracers. So the host sees only its own
ops, and differentiates, batches, shards and fuses them itself.

A rule gives what the op's NumPy kernel gives, and has the gradient of the op's Autograd impl.
"""
