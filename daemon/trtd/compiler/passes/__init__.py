"""Rewrites of a graph, the same for every backend. Each pass is a module with an `apply`."""
