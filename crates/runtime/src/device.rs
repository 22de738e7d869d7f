use std::fmt;
use std::str::FromStr;

/// Where an [`Engine`](crate::Engine) computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// This machine's processor.
    #[default]
    Cpu,
    /// The first NVIDIA GPU that `CUDA_VISIBLE_DEVICES` leaves visible.
    Cuda,
    /// A GPU's launches and kernel sources, run slowly on the host. It needs a C++ compiler.
    #[doc(hidden)]
    CudaStandIn,
}

impl Device {
    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::CudaStandIn => "cuda-stand-in",
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let mut all = [Self::Cpu, Self::Cuda, Self::CudaStandIn].into_iter();
        all.find(|device| device.name() == name)
            .ok_or_else(|| format!("`{name}` is not a device; use cpu or cuda"))
    }
}
