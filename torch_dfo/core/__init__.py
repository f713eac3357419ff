"""Building blocks that know no optimizer and no scoring path."""
