"""Rewrite an icefall recipe's scripts; the ``patch`` command is the way in.

Scripts that release 0.1 patched import :mod:`.runtime`, so nothing is imported here.
"""
