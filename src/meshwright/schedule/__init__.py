"""Pipeline schedules as lists of actions, with a simulator. No torch."""
