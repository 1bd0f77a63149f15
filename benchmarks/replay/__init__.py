"""Records what a checkout of trtd makes of many models, so that a refactoring can be compared."""
