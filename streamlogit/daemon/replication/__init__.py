"""The replicated log as a state machine, without I/O: records to blocks, blocks to decisions."""
