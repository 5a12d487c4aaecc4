"""Internal utilities: input validation, random streams, checkpointing, execution and output."""
