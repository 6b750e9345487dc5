"""Trackers for `attach(track=...)`. docs/keys.md defines what each one writes and says what it costs."""
