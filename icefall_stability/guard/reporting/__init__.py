"""Listeners, failure records and their replay. Nothing here changes the run."""
