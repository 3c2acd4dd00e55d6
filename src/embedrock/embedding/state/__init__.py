"""What an engine remembers between calls: rows, slots, keys and counters, and the memory that they live in."""
