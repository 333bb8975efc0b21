"""Long, seeded searches for faults. `make hunt` runs them all; the tests run a slice of each."""
