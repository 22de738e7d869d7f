//! Tests of the crate as its users see it.

mod arrays;
mod columns;
mod folders;
mod formats;
mod loading;
mod preprocessing;
mod support;
mod tables;
mod text;
