"""Training scripts as people write them. None of them imports gradmeter."""
