"""Rewrite an icefall recipe's scripts; the ``patch`` command is the way in."""
