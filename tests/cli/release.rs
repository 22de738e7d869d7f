//! What the release stored opens in this build.
