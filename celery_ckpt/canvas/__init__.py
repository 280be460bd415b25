"""The task base and the chain that users write with."""
