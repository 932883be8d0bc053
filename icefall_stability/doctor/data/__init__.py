"""``check-data``: manifests -> problems -> a report and a cleaned manifest."""
