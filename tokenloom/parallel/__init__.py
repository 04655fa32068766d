"""What crosses processes: the world of ranks, sharded layers, collectives and the channel."""
