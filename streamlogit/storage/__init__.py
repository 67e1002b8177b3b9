"""Engine state on disk: model files, snapshots and the scratch file of waiting events."""
