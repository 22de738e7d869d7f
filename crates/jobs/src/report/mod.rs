//! What the report of a training job shows.

mod confusion;
mod curves;
mod findings;
mod job;
pub(crate) mod timeline;

pub(crate) use shardwise_run::Table;
use shardwise_run::{Chart, Report, Scale};

pub(crate) use self::confusion::Confusion;
pub(crate) use self::findings::{Findings, Picture};
pub(crate) use self::job::JobReport;
