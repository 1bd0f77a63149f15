"""The accuracy gate: compares a converted graph, and an engine, with the original model."""
