"""What crosses processes: sharded layers and the channel."""
