"""Rewrite an icefall recipe's scripts; the ``patch`` command is the way in.

Patched scripts import :mod:`.runtime`, so nothing is imported here.
"""
