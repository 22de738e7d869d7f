//! Which images of a data set are trained on, and which are validated on.
