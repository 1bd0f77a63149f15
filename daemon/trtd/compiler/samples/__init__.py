"""One reader for each form that samples come in. `dataset.py` is the interface to them."""
