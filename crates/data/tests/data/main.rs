//! Tests of the crate as its users see it.

mod arrays;
mod cifar;
mod columns;
mod depth;
mod folders;
mod formats;
mod listings;
mod loading;
mod memory;
mod preprocessing;
mod raw_tables;
mod samples;
mod sentences;
mod support;
mod tables;
mod text;
mod tiffs;
mod tokenizers;
