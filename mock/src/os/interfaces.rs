//! The host's network interfaces.

use std::{ffi::CStr, io, iter, net::IpAddr, ptr};

use crate::error::{Fail, Result};

/// One address of an interface.
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) address: IpAddr,
}

pub(crate) fn interfaces() -> Result<Vec<Interface>> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is valid for a write.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        let error = io::Error::last_os_error();
        return Err(Fail::os("list the network interfaces", error));
    }
    // SAFETY: each link is null or points to an entry, which lasts until the list is freed.
    let entry_at = |link: *mut libc::ifaddrs| unsafe { link.as_ref() };
    let interfaces = iter::successors(entry_at(list), |entry| entry_at(entry.ifa_next))
        // SAFETY: the entry is from `getifaddrs`.
        .filter_map(|entry| unsafe { read(entry) })
        .collect();
    // SAFETY: the list is from `getifaddrs`, and nothing refers to it any more.
    unsafe { libc::freeifaddrs(list) };
    Ok(interfaces)
}

/// # Safety
/// `entry` must be part of a list from `getifaddrs`.
unsafe fn read(entry: &libc::ifaddrs) -> Option<Interface> {
    // SAFETY: the address is null or a struct of its family, and the name is a C string.
    unsafe {
        let address = match i32::from(entry.ifa_addr.as_ref()?.sa_family) {
            libc::AF_INET => {
                let socket = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                socket.sin_addr.s_addr.to_ne_bytes().into()
            }
            libc::AF_INET6 => {
                let socket = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                socket.sin6_addr.s6_addr.into()
            }
            _ => return None,
        };
        let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into();
        Some(Interface { name, address })
    }
}
