"""Once a law has found a fault: its smallest case, its line and its usual cause."""
