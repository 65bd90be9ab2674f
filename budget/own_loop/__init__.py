"""The runner behind `budget.Run`: all of a user's own loop but its steps."""
