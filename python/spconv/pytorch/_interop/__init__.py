"""What the distributions under compat/ share. Their coordinates have any sign, and count cells of the finest level."""
