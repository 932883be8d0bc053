"""From a batch to new weights: the passes, the agreement of the ranks, and the update."""
