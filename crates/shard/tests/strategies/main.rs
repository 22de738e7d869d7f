//! What strategies cost, with no kernel run. That they give the right results is tested in the runtime.

mod models;
mod search;
mod transfers;
