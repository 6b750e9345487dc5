"""The `gradmeter` command."""
