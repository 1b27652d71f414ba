"""Plans and executes the reads of a dataset's row groups within a memory budget."""
