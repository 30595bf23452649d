"""Private: what differs between the four tasks. The trainer and the tester share it."""
