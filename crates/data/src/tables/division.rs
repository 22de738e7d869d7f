//! Which rows of a table are trained on, and which are validated on.
