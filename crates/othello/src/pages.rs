//! Memory for tables that are read at random.

use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// At least so many zero `bytes`, from the start of a page. Large ones lie in huge pages if the system
/// has them, as nearly every read would otherwise miss the TLB too.
pub fn zeroed(bytes: usize) -> std::io::Result<MmapMut> {
    let memory =
        MmapMut::map_anon(bytes.next_multiple_of(if bytes > HUGE_PAGE { HUGE_PAGE } else { 1 }))?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}
