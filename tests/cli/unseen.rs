//! No sample that the weights were trained on is validated on.
