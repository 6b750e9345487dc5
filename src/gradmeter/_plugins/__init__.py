"""What policies, skip rules and trackers share: their options, their state, and what they are shown."""
