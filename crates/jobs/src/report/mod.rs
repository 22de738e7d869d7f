//! What the report of a training job shows.

mod confusion;
mod curves;
mod findings;
mod job;
pub(crate) mod timeline;

use shardwise_run::{Chart, Report, Scale, Table};

pub(crate) use self::confusion::Confusion;
pub(crate) use self::findings::{Findings, Picture};
pub(crate) use self::job::JobReport;
