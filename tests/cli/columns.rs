//! What is made of a table's columns.
