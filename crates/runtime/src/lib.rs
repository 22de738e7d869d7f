//! Replays shardwise plans on a device.
