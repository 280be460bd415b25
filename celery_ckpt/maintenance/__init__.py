"""Provides a worker's background threads: the heartbeat, the sweeper and the pruner."""
