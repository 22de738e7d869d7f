//! Machines with mocks of NVIDIA's libraries. A process loads its libraries once, so a test runs
//! itself again on such a machine.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::gpu::libraries::Part;

const CHILD: &str = "SHARDWISE_TEST_ON_MOCKS";
const NCCL: &str = include_str!("mock_nccl.cpp");

pub fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Its places are `system`, for the loader, and the Python environments `active` and `other`.
pub struct Machine(TempDir);

impl Machine {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Builds a library of this `release`, as 10,000 × major + 100 × minor, for a major `cuda`.
    pub fn install(&self, place: &str, part: Part, release: usize, cuda: usize) {
        let (major, minor, runtime) = (release / 10_000, release / 100 % 100, cuda * 1000);
        let returns = |name: &str, value: usize| format!("long {name}() {{ return {value}; }}\n");
        let writes =
            |name: &str, value: usize| format!("void {name}(int* v) {{ *v = {value}; }}\n");
        let (file, mut source) = match part {
            Part::Driver => {
                ("libcuda.so".into(), writes("cuDriverGetVersion", 1000 * major + 10 * minor))
            }
            Part::Nvrtc => (
                format!("libnvrtc.so.{cuda}"),
                format!("void nvrtcVersion(int* a, int* b) {{ *a = {major}, *b = {minor}; }}\n"),
            ),
            Part::CublasLt => (
                format!("libcublasLt.so.{cuda}"),
                returns("cublasLtGetVersion", release)
                    + &returns("cublasLtGetCudartVersion", runtime),
            ),
            Part::Cudnn => (
                "libcudnn.so.9".into(),
                returns("cudnnGetVersion", release) + &returns("cudnnGetCudartVersion", runtime),
            ),
            Part::Nccl => ("libnccl.so.2".into(), writes("ncclGetVersion", release)),
        };
        let behaviour = if part == Part::Nccl { NCCL } else { "" };
        let is_missing =
            |name: &&&str| !format!("{behaviour}{source}").contains(&format!(" {name}("));
        let stubs: String =
            part.functions().iter().filter(is_missing).map(|name| returns(name, 0)).collect();
        source = format!("{behaviour}extern \"C\" {{\n{source}{stubs}}}\n");

        let folder = match place {
            "system" => self.path(place),
            _ => self.path(place).join(format!("lib/python3.11/site-packages/nvidia/cu{cuda}/lib")),
        };
        fs::create_dir_all(&folder).unwrap();
        fs::write(self.path("mock.cpp"), source).unwrap();
        let mut compiler = Command::new("c++");
        compiler.args(["-shared", "-fPIC", &format!("-Wl,-soname,{file}"), "-o"]);
        assert!(
            compiler.arg(folder.join(file)).arg(self.path("mock.cpp")).status().unwrap().success()
        );
    }

    /// Runs the present test there, and returns what it prints, with the machine's folder left out.
    pub fn run_this_test(&self) -> String {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg(std::thread::current().name().unwrap());
        command.args(["--exact", "--include-ignored", "--nocapture"]).env_clear().env(CHILD, "");
        command.env("LD_LIBRARY_PATH", self.path("system")).env("VIRTUAL_ENV", self.path("active"));
        command.env("PATH", self.path("other/bin")).env("HOME", self.path("home"));
        let done = command.output().unwrap();
        let text = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
        assert!(done.status.success() && text.contains("1 passed"), "{text}");
        text.replace(self.path("").to_str().unwrap(), "")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}
