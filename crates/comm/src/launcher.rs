//! Reads a process's place in its group from what its launcher left in the environment.

use crate::error::{Error, Result};
use crate::join::GroupId;

/// What [`Workers`](crate::Workers) sets.
pub(crate) const RANK: &str = "SHARDWISE_RANK";
pub(crate) const SIZE: &str = "SHARDWISE_WORLD_SIZE";
pub(crate) const GROUP: &str = "SHARDWISE_GROUP";

/// Slurm numbers its batch and interactive shells from here up. They are no group.
const SLURM_SHELL_STEPS: usize = 0xffff_fff0;

/// The variables for a rank of launchers that give no size: PMIx's, Hydra's with `-pmi-port`,
/// MVAPICH's `mpirun_rsh`, and Cray's PALS and ALPS.
const BARE_RANKS: [&str; 5] =
    ["PMIX_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE"];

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
    /// Another launcher of MPI programs, such as `prun`, which leaves it to MPI to count the ranks.
    OtherMpi,
    /// Whatever has set `RANK`, `WORLD_SIZE` and `MASTER_PORT` without being `torchrun`. That may be a
    /// script that starts the ranks, or only a container's or a shell's settings.
    Script,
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
    ///
    /// Under [`Launcher::OtherMpi`] this starts MPI.
    pub fn detect() -> Result<Option<Self>> {
        Environment(&|name| std::env::var(name).ok()).launch(crate::mpi::world_size)
    }

    /// The variables that call this process one of several, for a message: `RANK=1 WORLD_SIZE=2`.
    pub fn evidence() -> Option<String> {
        Environment(&|name| std::env::var(name).ok()).evidence()
    }
}

/// A launcher, and the names of its variables.
#[derive(Clone, Copy)]
struct Variables {
    launcher: Launcher,
    rank: &'static str,
    local_rank: &'static str,
    size: Option<&'static str>,
}

impl Variables {
    fn of(launcher: Launcher, [rank, local_rank, size]: [&'static str; 3]) -> Option<Self> {
        Some(Self { launcher, rank, local_rank, size: Some(size) })
    }
}

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    /// `export RANK=` is a usual way to be rid of a variable.
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn text(&self, name: &str) -> Result<String> {
        self.get(name).ok_or_else(|| Error::Invalid(format!("the launcher has not set {name}")))
    }

    fn number(&self, name: &str) -> Result<usize> {
        let text = self.text(name)?;
        let bad = |_| Error::Invalid(format!("{name} is `{text}`, which is not a whole number"));
        text.parse().map_err(bad)
    }

    fn is_of_one(&self, variables: Variables) -> bool {
        variables.size.is_some_and(|size| self.number(size) == Ok(1))
    }

    /// Launchers nest, as `torchrun` does under `srun`, so the innermost is looked for first.
    fn variables(&self) -> Option<Variables> {
        let torch = ["RANK", "LOCAL_RANK", "WORLD_SIZE"];
        let has_torch = ["RANK", "WORLD_SIZE", "MASTER_PORT"].iter().all(|name| self.has(name));
        let cluster = self.cluster_variables();
        if self.has(RANK) {
            Variables::of(Launcher::Workers, [RANK, RANK, SIZE])
        } else if has_torch && self.has("TORCHELASTIC_RUN_ID") {
            Variables::of(Launcher::Torchrun, torch)
        } else if has_torch
            && self.number("WORLD_SIZE") != Ok(1)
            && cluster.is_none_or(|it| it.size.is_none() || self.is_of_one(it))
        {
            // Beside a launcher of several ranks, they are copies of its own or left over.
            Variables::of(Launcher::Script, torch)
        } else {
            cluster
        }
    }

    fn cluster_variables(&self) -> Option<Variables> {
        let srun = self.number("SLURM_STEP_ID").is_ok_and(|step| step < SLURM_SHELL_STEPS);
        // A launcher may start its own daemons with `srun`, whose variables its ranks inherit.
        let has_other_pmix = self.get("PMIX_NAMESPACE").is_some_and(|it| !it.starts_with("slurm"));
        if self.has("OMPI_COMM_WORLD_RANK") {
            let names =
                ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"];
            Variables::of(Launcher::OpenMpi, names)
        } else if self.has("PMI_RANK") && (self.has("MPI_LOCALRANKID") || !srun) {
            Variables::of(Launcher::Mpich, ["PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"])
        } else if srun && !(has_other_pmix && self.has("PMIX_RANK")) {
            Variables::of(Launcher::Slurm, ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"])
        } else {
            let rank = BARE_RANKS.into_iter().find(|name| self.has(name))?;
            Some(Variables { launcher: Launcher::OtherMpi, rank, local_rank: rank, size: None })
        }
    }

    fn evidence(&self) -> Option<String> {
        let Variables { rank, size, .. } = self.variables().filter(|&it| !self.is_of_one(it))?;
        let set = |name| Some(format!("{name}={}", self.get(name)?));
        Some([rank].into_iter().chain(size).filter_map(set).collect::<Vec<_>>().join(" "))
    }

    fn launch(&self, mpi_size: impl FnOnce(Launcher) -> Result<usize>) -> Result<Option<Launch>> {
        let Some(names) = self.variables() else { return Ok(None) };
        let (launcher, rank) = (names.launcher, self.number(names.rank)?);
        let size = match names.size {
            Some(size) => self.number(size)?,
            // With no server to ask, MPI would tell every rank that it is alone.
            None if names.rank == "PMIX_RANK" && !self.has("PMIX_NAMESPACE") => {
                let cause = "the launcher does not tell how many ranks it has started";
                return Err(Error::Invalid(cause.into()));
            }
            None => match mpi_size(launcher)? {
                size if rank < size => size,
                size => {
                    return Err(Error::System(format!(
                        "MPI does not match the launcher: it sees a world of {size}, but this is rank \
                         {rank}. Set SHARDWISE_MPI_LIBRARY to the launcher's library"
                    )));
                }
            },
        };
        let local_rank =
            if self.has(names.local_rank) { self.number(names.local_rank)? } else { rank };
        let place = Place { rank, local_rank, size }.check()?;
        Ok(Some(Launch { launcher, place, group: self.group(launcher)? }))
    }

    fn group(&self, launcher: Launcher) -> Result<Option<GroupId>> {
        let id = |names: &[&str]| {
            let values: Vec<_> = names.iter().map(|it| self.get(it).unwrap_or_default()).collect();
            GroupId::from(values.join("/"))
        };
        Ok(match launcher {
            Launcher::Workers => Some(self.text(GROUP)?.into()),
            Launcher::Torchrun | Launcher::Script => {
                let here = self.get("LOCAL_WORLD_SIZE");
                let names = [
                    "MASTER_ADDR",
                    "MASTER_PORT",
                    "TORCHELASTIC_RUN_ID",
                    "TORCHELASTIC_RESTART_COUNT",
                ];
                (here.is_none() || here == self.get("WORLD_SIZE")).then(|| id(&names))
            }
            Launcher::Slurm if self.number("SLURM_STEP_NUM_NODES") == Ok(1) => {
                Some(id(&["SLURM_JOB_ID", "SLURM_STEP_ID"]))
            }
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with<T>(variables: &str, read: impl FnOnce(Environment) -> T) -> T {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        read(Environment(&|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into())))
    }

    /// Where MPI is asked, it sees 4 ranks.
    fn read(variables: &str) -> Result<Option<Launch>> {
        with(variables, |environment| environment.launch(|_| Ok(4)))
    }

    #[test]
    fn each_launcher_is_recognised() {
        let slurm = "SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NTASKS=4";
        let script = "RANK=3 LOCAL_RANK=1 WORLD_SIZE=4 MASTER_PORT=1";
        let torch = format!("{script} TORCHELASTIC_RUN_ID=none");
        let open = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=4";
        let outer = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=2";
        for (variables, launcher, local) in [
            (format!("{slurm} SLURM_STEP_NUM_NODES=2"), Launcher::Slurm, false),
            (format!("{slurm} SLURM_STEP_NUM_NODES=1 PMI_RANK=3"), Launcher::Slurm, true),
            (format!("{slurm} PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.7.0"), Launcher::Slurm, false),
            (format!("{torch} LOCAL_WORLD_SIZE=4"), Launcher::Torchrun, true),
            (format!("{torch} LOCAL_WORLD_SIZE=2 {outer}"), Launcher::Torchrun, false),
            (format!("{script} SLURM_STEP_ID=0 SLURM_NTASKS=1"), Launcher::Script, true),
            (format!("{open} {script}"), Launcher::OpenMpi, false),
            (format!("{open} RANK=0 WORLD_SIZE=1 MASTER_PORT=1"), Launcher::OpenMpi, false),
            (format!("{open} RANK=0 WORLD_SIZE=2 MASTER_PORT=1"), Launcher::OpenMpi, false),
            (format!("{open} {outer}"), Launcher::OpenMpi, false),
            (format!("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 {outer}"), Launcher::Mpich, false),
        ] {
            let launch = read(&variables).unwrap().unwrap();
            assert_eq!((launch.launcher, launch.group.is_some()), (launcher, local), "{variables}");
            assert_eq!(launch.place, Place { rank: 3, local_rank: 1, size: 4 }, "{variables}");
        }
    }

    #[test]
    fn mpi_counts_the_ranks_of_a_launcher_that_gives_no_size() {
        for variables in [
            "PMIX_RANK=3 PMIX_NAMESPACE=prterun",
            "PMIX_RANK=3 PMIX_NAMESPACE=prterun SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1",
            "PMI_ID=3 RANK=0 WORLD_SIZE=1 MASTER_PORT=1",
        ] {
            let Launch { launcher, place, .. } = read(variables).unwrap().unwrap();
            assert_eq!((launcher, place.rank, place.size), (Launcher::OtherMpi, 3, 4));
        }
    }

    #[test]
    fn a_batch_script_and_stray_variables_are_no_group() {
        for variables in [
            "SLURM_PROCID=0 SLURM_NTASKS=4",
            "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290",
            "RANK=3",
            "RANK= WORLD_SIZE=2 MASTER_PORT=1 PMI_RANK=",
        ] {
            assert_eq!(read(variables), Ok(None), "{variables}");
        }
    }

    #[test]
    fn only_a_group_of_several_has_evidence() {
        let evidence = |variables| with(variables, |environment| environment.evidence());
        assert_eq!(evidence("PMI_SIZE=2 PMI_RANK=x").unwrap(), "PMI_RANK=x PMI_SIZE=2");
        assert_eq!(evidence("PMIX_RANK=0").unwrap(), "PMIX_RANK=0");
        assert_eq!(evidence("PMI_SIZE=1 PMI_RANK=0"), None);
    }

    #[test]
    fn bad_variables_are_named() {
        for (variables, message) in [
            ("PMI_RANK=x PMI_SIZE=2", "PMI_RANK is `x`, which is not a whole number"),
            ("PMI_RANK=0", "the launcher has not set PMI_SIZE"),
            ("PMI_RANK=2 PMI_SIZE=2", "there is no rank 2 among 2"),
            ("PMIX_RANK=0", "the launcher does not tell how many ranks"),
            ("PMI_ID=4", "MPI does not match the launcher"),
        ] {
            assert!(read(variables).unwrap_err().to_string().starts_with(message), "{variables}");
        }
    }
}
