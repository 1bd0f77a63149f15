"""All that changes or judges a graph. It runs in children, in trtd's own interpreter."""
