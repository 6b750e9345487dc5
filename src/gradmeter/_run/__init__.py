"""`gradmeter run`: `launch` starts the command, and the rest runs in those of its processes that train."""
