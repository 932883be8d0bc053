"""Learning rates: backing ``base_lr`` off, and warm-up and annealing schedules."""
