use memmap2::MmapMut;

use crate::{Address, CpuError};

const HUGE_PAGE: usize = 2 << 20;
const LINE: usize = 64;

/// Zeroed memory that starts on a cache line and never moves. A large buffer asks for huge pages,
/// and takes up memory only where it has been touched.
#[derive(Debug)]
pub struct Buffer {
    start: Address,
    len: usize,
    /// Only keeps the memory alive. All access is through `start`.
    _owner: Owner,
}

#[derive(Debug)]
enum Owner {
    Heap { _bytes: Vec<u8> },
    Mapped { _pages: MmapMut },
}

impl Buffer {
    /// A buffer of `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self, CpuError> {
        if len < HUGE_PAGE {
            return Ok(Self::on_heap(len));
        }
        let mut pages = MmapMut::map_anon(len.saturating_add(HUGE_PAGE))
            .map_err(|error| CpuError::Memory(len, error))?;
        let skipped = pages.as_ptr().align_offset(HUGE_PAGE);
        // Only advice: without huge pages everything still works.
        #[cfg(target_os = "linux")]
        let _ = pages.advise_range(memmap2::Advice::HugePage, skipped, len);
        let start = Address(pages.as_mut_ptr().wrapping_add(skipped));
        Ok(Self { start, len, _owner: Owner::Mapped { _pages: pages } })
    }

    fn on_heap(len: usize) -> Self {
        let mut bytes = vec![0u8; len + LINE];
        let start = Address(bytes.as_mut_ptr().wrapping_add(bytes.as_ptr().align_offset(LINE)));
        Self { start, len, _owner: Owner::Heap { _bytes: bytes } }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the buffer starts.
    pub fn address(&self) -> Address {
        self.start
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner holds `len` initialised bytes from `start`.
        unsafe { std::slice::from_raw_parts(self.start.0, self.len) }
    }

    /// The contents, to be changed.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start.0, self.len) }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self::on_heap(0)
    }
}
