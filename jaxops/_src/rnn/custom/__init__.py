"""`scan_cell`: recurrences whose cell is the caller's own function."""
