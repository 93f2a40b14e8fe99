"""Work that is done once, stored under a key of all that it depends on, and shared among hosts."""
