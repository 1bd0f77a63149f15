"""Keeps a copy of each of `[[sources]]`: models on Hugging Face or in a bucket.

The daemon imports `poller` and `messages`. The rest runs in a child, from `child`.
"""
