"""Learning rates: when ``base_lr`` is to blame, backing it off, and schedules."""
