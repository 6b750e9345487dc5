"""What one rank can see of each everyday mistake, with no wait for the device."""
