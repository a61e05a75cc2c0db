"""Functionalization: programs with views and writes, as calls of ops that write nothing."""
