"""Recording: pure op calls as the nodes of a block."""
