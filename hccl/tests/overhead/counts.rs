//! Counts of heap allocations, and of calls to an idle library.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator. The provided `realloc` calls `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(address, layout) }
    }
}

/// Those of the calling thread so far.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// The function `name` of an idle library, which gives the number of its calls so far.
pub fn call_counter(name: &[u8]) -> extern "C" fn() -> u64 {
    // SAFETY: the idle libraries define their counters with this type, and are loaded globally and
    // for good.
    unsafe { *libloading::os::unix::Library::this().get(name).unwrap() }
}
