//! Reads a process's place in its group from what its launcher left in the environment.

use crate::error::{Error, Result};
use crate::join::GroupId;

/// What [`Workers`](crate::Workers) sets.
pub(crate) const RANK: &str = "SHARDWISE_RANK";
pub(crate) const SIZE: &str = "SHARDWISE_WORLD_SIZE";
pub(crate) const GROUP: &str = "SHARDWISE_GROUP";

/// Slurm numbers its batch and interactive shells from here up. They are no group.
const SLURM_SHELL_STEPS: usize = 0xffff_fff0;

/// Where a rank stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// From 0.
    pub rank: usize,
    /// Among the ranks on its machine.
    pub local_rank: usize,
    /// The number of ranks.
    pub size: usize,
}

impl Place {
    pub(crate) fn check(self) -> Result<Self> {
        let Self { rank, local_rank, size } = self;
        if rank >= size {
            return Err(Error::Invalid(format!("there is no rank {rank} among {size}")));
        }
        if local_rank >= size {
            return Err(Error::Invalid(format!(
                "there is no local rank {local_rank} among {size}"
            )));
        }
        Ok(self)
    }
}

/// A program that starts the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// This crate's [`Workers`](crate::Workers).
    Workers,
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// The `mpirun` of MPICH or of one of its relatives.
    Mpich,
    /// Slurm's `srun`.
    Slurm,
}

/// How this process was started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// By what.
    pub launcher: Launcher,
    /// As which rank.
    pub place: Place,
    /// An id to meet by, where the launcher gives one and has put all ranks on one machine.
    pub group: Option<GroupId>,
}

impl Launch {
    /// Reads the environment. `None` means that no launcher started this process.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// Launchers nest, as `torchrun` does under `srun`, so the innermost is looked for first.
    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let set = |name| get(name).is_some();
        let text = |name: &str| {
            get(name).ok_or_else(|| Error::Invalid(format!("the launcher has not set {name}")))
        };
        let number = |name: &str| {
            let text = text(name)?;
            let bad =
                |_| Error::Invalid(format!("{name} is `{text}`, which is not a whole number"));
            text.parse::<usize>().map_err(bad)
        };
        let id = |names: &[&str]| {
            let values: Vec<_> = names.iter().map(|name| get(name).unwrap_or_default()).collect();
            GroupId::from(values.join("/"))
        };
        let srun = number("SLURM_STEP_ID").is_ok_and(|step| step < SLURM_SHELL_STEPS);
        // A script copies its launcher's variables to PyTorch's names, which torchrun alone sets in full.
        let originals = [
            ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            ["PMI_RANK", "PMI_SIZE"],
            ["SLURM_PROCID", "SLURM_NTASKS"],
        ];
        let are_copies = !set("LOCAL_WORLD_SIZE")
            && originals.iter().any(|names| names.map(&get) == ["RANK", "WORLD_SIZE"].map(&get));

        let (launcher, [rank, local_rank, size], group) = if set(RANK) {
            (Launcher::Workers, [RANK, RANK, SIZE], Some(text(GROUP)?.into()))
        } else if set("RANK") && set("WORLD_SIZE") && set("MASTER_PORT") && !are_copies {
            let local = !set("LOCAL_WORLD_SIZE") || get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE");
            let names =
                ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"];
            (Launcher::Torchrun, ["RANK", "LOCAL_RANK", "WORLD_SIZE"], local.then(|| id(&names)))
        } else if set("OMPI_COMM_WORLD_RANK") {
            let names =
                ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"];
            (Launcher::OpenMpi, names, None)
        } else if set("PMI_RANK") && (set("MPI_LOCALRANKID") || !srun) {
            (Launcher::Mpich, ["PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"], None)
        } else if srun {
            let local = number("SLURM_STEP_NUM_NODES") == Ok(1);
            let group = local.then(|| id(&["SLURM_JOB_ID", "SLURM_STEP_ID"]));
            (Launcher::Slurm, ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"], group)
        } else {
            return Ok(None);
        };
        let local_rank = number(if set(local_rank) { local_rank } else { rank })?;
        let place = Place { rank: number(rank)?, local_rank, size: number(size)? }.check()?;
        Ok(Some(Self { launcher, place, group }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Launch>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Launch::from_variables(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn each_launcher_is_recognised() {
        let slurm = "SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NTASKS=4";
        let torch = "RANK=3 LOCAL_RANK=1 WORLD_SIZE=4 MASTER_PORT=1";
        let open = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=4";
        let outer = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=2";
        for (variables, launcher, local) in [
            (format!("{slurm} SLURM_STEP_NUM_NODES=2"), Launcher::Slurm, false),
            (format!("{slurm} SLURM_STEP_NUM_NODES=1 PMI_RANK=3"), Launcher::Slurm, true),
            (format!("{torch} LOCAL_WORLD_SIZE=4"), Launcher::Torchrun, true),
            (format!("{torch} LOCAL_WORLD_SIZE=2 {outer}"), Launcher::Torchrun, false),
            (format!("{open} {torch}"), Launcher::OpenMpi, false),
            (format!("{open} {outer}"), Launcher::OpenMpi, false),
            (format!("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 {outer}"), Launcher::Mpich, false),
        ] {
            let launch = read(&variables).unwrap().unwrap();
            assert_eq!((launch.launcher, launch.group.is_some()), (launcher, local), "{variables}");
            assert_eq!(launch.place, Place { rank: 3, local_rank: 1, size: 4 }, "{variables}");
        }
    }

    #[test]
    fn a_batch_script_is_no_group() {
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=4"), Ok(None));
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290"), Ok(None));
    }

    #[test]
    fn bad_variables_are_named() {
        for (variables, message) in [
            ("PMI_RANK=x PMI_SIZE=2", "PMI_RANK is `x`, which is not a whole number"),
            ("PMI_RANK=0", "the launcher has not set PMI_SIZE"),
            ("PMI_RANK=2 PMI_SIZE=2", "there is no rank 2 among 2"),
        ] {
            assert_eq!(read(variables).unwrap_err().to_string(), message);
        }
    }
}
