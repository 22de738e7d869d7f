//! Which machine this is, and who is at the other end of a socket.

use std::os::unix::net::UnixStream;

use rustix::process::geteuid;

/// Equal for the processes of one kernel.
#[doc(hidden)]
#[cfg(not(target_vendor = "apple"))]
pub fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// Equal for the processes of one kernel.
#[doc(hidden)]
#[cfg(target_vendor = "apple")]
pub fn boot_id() -> Option<String> {
    let mut text = [0u8; 64];
    let (name, mut len) = (c"kern.bootsessionuuid", text.len());
    // SAFETY: the name ends in a zero, `text` has room for `len` bytes, and no new value is given.
    let code = unsafe {
        libc::sysctlbyname(
            name.as_ptr(),
            text.as_mut_ptr().cast(),
            &mut len,
            std::ptr::null_mut(),
            0,
        )
    };
    (code == 0).then(|| String::from_utf8_lossy(&text[..len]).into())
}

/// Equal for processes that can meet at a local socket: one kernel, network namespace and user.
#[doc(hidden)]
pub fn machine() -> Option<String> {
    use std::os::unix::fs::MetadataExt;
    let network = match cfg!(target_os = "linux") {
        true => std::fs::metadata("/proc/self/ns/net").ok()?.ino(),
        false => 0,
    };
    Some(format!("{} {network} {}", boot_id()?, geteuid().as_raw()))
}

#[cfg(target_os = "linux")]
pub(crate) fn is_same_user(stream: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(stream).is_ok_and(|peer| peer.uid == geteuid())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_same_user(stream: &UnixStream) -> bool {
    use std::os::fd::AsRawFd;
    let (mut user, mut group) = (0, 0);
    // SAFETY: the socket is open, and the call only writes the two ids.
    let code = unsafe { libc::getpeereid(stream.as_raw_fd(), &mut user, &mut group) };
    code == 0 && user == geteuid().as_raw()
}
