"""The passes that decide, for every back end, what runs together and where each value lives."""
