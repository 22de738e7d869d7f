//! The memory that plans take, and that the machine has.

mod batch;
mod footprint;
mod system;

pub use self::batch::BatchSizes;
pub use self::footprint::Footprint;
pub use self::system::{available_bytes, held_bytes, peak_bytes};
