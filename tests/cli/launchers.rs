//! Runs under launchers, and under what they leave behind.
