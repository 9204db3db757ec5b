"""End-to-end speed, from encoded bytes to results, compared with other tools."""
