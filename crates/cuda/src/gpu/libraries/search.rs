//! Chooses among the copies of NVIDIA's libraries that a machine has.

use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};

use super::Part;
use super::probe::{Facts, probe};

/// The libraries that load and call each other, and so must be for one major version of CUDA.
pub const SET: [Part; 3] = [Part::Nvrtc, Part::CublasLt, Part::Cudnn];
const OLDEST_CUDA: usize = 12;
const NEWEST_KNOWN_CUDA: usize = 13;

/// Where libraries are installed.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Wherever the system's loader finds them. That includes those that PyTorch has loaded.
    System,
    /// NVIDIA's wheels in one Python environment's folder of packages.
    Wheels(PathBuf),
}

impl Source {
    /// All, in the order of preference.
    pub fn all() -> Vec<Self> {
        // An activated environment leads the PATH, and `pip --user` puts its scripts there too.
        let programs = env::var_os("PATH").unwrap_or_default();
        let prefixes = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os))
            .map(PathBuf::from)
            .chain(env::split_paths(&programs).filter_map(|folder| Some(folder.parent()?.into())))
            .chain(env::home_dir().map(|home| home.join(".local")));
        let mut all = vec![Self::System];
        for prefix in prefixes.filter(|it| it.is_absolute()) {
            for source in matches(&prefix, "lib/python3*/*-packages").map(Self::Wheels) {
                if !all.contains(&source) {
                    all.push(source);
                }
            }
        }
        all
    }

    fn files(&self, name: &str) -> Vec<PathBuf> {
        match self {
            Self::System => vec![name.into()],
            Self::Wheels(packages) => matches(packages, &format!("nvidia/*/lib/{name}")).collect(),
        }
    }
}

pub fn matches(folder: &Path, pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let pattern = folder.to_str().map(|it| format!("{}/{pattern}", glob::Pattern::escape(it)));
    pattern.and_then(|it| glob::glob(&it).ok()).into_iter().flatten().flatten()
}

/// A library that is new enough, and has every function.
#[derive(Clone)]
pub struct Choice {
    pub source: Source,
    pub file: PathBuf,
    pub facts: Facts,
}

/// Looks at each file once, and only when it is needed.
#[derive(Default)]
pub struct Search {
    seen: HashMap<PathBuf, Option<Facts>>,
    /// Why files were passed over.
    refusals: Vec<(Part, String)>,
}

impl Search {
    /// The parts of [`SET`] for a driver that runs up to `driver`'s CUDA, with the CUDA that they are
    /// for. One source's whole set counts before a mixture. If there is neither, it is the fullest.
    pub fn set(
        &mut self,
        sources: &[Source],
        driver: Option<usize>,
    ) -> (usize, [Option<Choice>; 3]) {
        let newest = driver.unwrap_or(NEWEST_KNOWN_CUDA).max(OLDEST_CUDA);
        let versions = (OLDEST_CUDA..=newest).rev();
        for source in sources {
            for cuda in versions.clone() {
                if SET.iter().all(|&part| self.find(part, [source], cuda).is_some()) {
                    return (cuda, SET.map(|part| self.find(part, [source], cuda)));
                }
            }
        }
        let mixtures = versions.map(|cuda| (cuda, SET.map(|part| self.find(part, sources, cuda))));
        let fullest = mixtures.min_by_key(|(_, set)| set.iter().filter(|it| it.is_none()).count());
        let (cuda, set) = fullest.expect("there is a version to try");
        for (part, _) in SET.into_iter().zip(&set).filter(|(_, choice)| choice.is_none()) {
            // Only so that the message can name a copy for another CUDA.
            for other in (OLDEST_CUDA..=newest.max(NEWEST_KNOWN_CUDA)).filter(|&it| it != cuda) {
                if let Some(Choice { file, .. }) = self.find(part, sources, other) {
                    self.refusals.push((part, format!("{} is for CUDA {other}", file.display())));
                }
            }
        }
        (cuda, set)
    }

    /// The first usable copy of `part` for this major version of CUDA.
    pub fn find<'a>(
        &mut self,
        part: Part,
        sources: impl IntoIterator<Item = &'a Source>,
        cuda: usize,
    ) -> Option<Choice> {
        sources.into_iter().find_map(|source| {
            source.files(&part.file(cuda)).into_iter().find_map(|file| {
                let facts = self.usable(part, &file).filter(|it| [0, cuda].contains(&it.cuda))?;
                Some(Choice { source: source.clone(), file, facts })
            })
        })
    }

    /// What is wrong with the copies of `part` that were seen.
    pub fn refusals(&self, part: Part) -> Vec<&str> {
        self.refusals.iter().filter(|it| it.0 == part).map(|it| &it.1[..]).collect()
    }

    fn usable(&mut self, part: Part, file: &Path) -> Option<Facts> {
        *self.seen.entry(file.into()).or_insert_with(|| {
            let refusal = match probe(part, file) {
                Ok(Some(facts)) => match part.fault(facts) {
                    Some(fault) => fault,
                    None => return Some(facts),
                },
                // The system's loader was asked for a bare name, which most likely it does not have.
                Ok(None) if file.is_relative() => return None,
                Ok(None) => "cannot be loaded".into(),
                Err(cause) => format!("cannot be looked at ({cause})"),
            };
            self.refusals.push((part, format!("{} {refusal}", file.display())));
            None
        })
    }
}
