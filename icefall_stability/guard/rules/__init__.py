"""The rules: pure functions of numbers that all ranks have agreed on. No torch and no I/O."""
