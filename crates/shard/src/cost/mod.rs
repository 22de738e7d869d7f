//! What a split step costs: kernels from a few measurements, links from their speeds, and the whole
//! from simulating every worker's plan beside the others'.

mod cluster;
mod kernels;
mod probe;
mod simulate;

pub use self::cluster::{Cluster, Link};
pub use self::kernels::Kernels;
pub(crate) use self::kernels::Kind;
pub use self::probe::Probe;
pub use self::simulate::{Activity, Interval, LayerCost, Simulation, Simulator};
