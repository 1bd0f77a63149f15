"""Engines from other hosts: a shared cache, a pool of builders, and archives.

Only `bucket` imports obstore, only `pool` temporalio, and only `signatures` cryptography.
"""
