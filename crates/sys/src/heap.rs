//! Counts the heap that each sandbox holds in the proxy.
//!
//! Most of it lies in the buffers of the TLS and HTTP libraries, which only the allocator sees. A
//! block is charged to the account of the thread that made it, and notes that account after its last
//! byte, since another thread may free it.

#![expect(unsafe_code, reason = "it is the allocator")]

use std::{
    alloc::{GlobalAlloc, Layout},
    cell::Cell,
    sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed},
};

/// Smaller blocks are the most frequent, and the limits on connections and requests bound them.
const MIN_COUNTED_BYTES: usize = 512;
/// Each TLS connection has one of these, which the note would put in a size class a quarter larger.
const TLS_BUFFER_BYTES: usize = 4096;
const ACCOUNT_COUNT: usize = 1024;
/// What a sandbox may hold however much the others do, so that they cannot shut it out.
const LEAST_SHARE: usize = 8 << 20;

/// The whole mebibytes of each sandbox, summed. So few blocks change it that threads do not contend for it.
static NODE_MEBIBYTES: AtomicIsize = AtomicIsize::new(0);
static NODE_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// An allocator, with its blocks counted.
pub struct Metered<A>(pub A);

/// Each has a cache line to itself.
#[repr(align(64))]
pub struct Account {
    bytes: AtomicUsize,
    /// Zero for none.
    limit: AtomicUsize,
    refusals: AtomicUsize,
}

static ACCOUNTS: [Account; ACCOUNT_COUNT] = [const {
    Account {
        bytes: AtomicUsize::new(0),
        limit: AtomicUsize::new(0),
        refusals: AtomicUsize::new(0),
    }
}; _];

thread_local! {
    static OWN: Cell<u16> = const { Cell::new(0) };
}

impl Account {
    /// Sandbox IDs start at 1, and all other threads have account 0.
    pub fn of(sandbox: u32) -> &'static Self {
        const { assert!((egress_common::MAX_SANDBOX_ID as usize) < ACCOUNT_COUNT) };
        &ACCOUNTS[sandbox as usize % ACCOUNT_COUNT]
    }

    pub fn charge_this_thread_to(sandbox: u32) {
        OWN.set(sandbox as u16);
    }

    pub fn of_this_thread() -> &'static Self {
        Self::of(OWN.get().into())
    }

    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    /// For all sandboxes together.
    pub fn set_node_limit(bytes: usize) {
        NODE_LIMIT.store(bytes, Relaxed);
    }

    /// Whether it is what the other sandboxes hold, and not its own limit, that bounds it.
    pub fn is_bound_by_node(&self) -> bool {
        self.allowance() < self.limit.load(Relaxed)
    }

    /// The last quarter is left for what is under way, and for telling the rest why it is refused.
    pub fn is_nearly_spent(&self) -> bool {
        self.bytes.load(Relaxed) > self.allowance() / 4 * 3
    }

    /// Whether it may take in more. If not, that is counted.
    pub fn admits_input(&self) -> bool {
        let admits = self.bytes.load(Relaxed) <= self.allowance();
        if !admits {
            self.refusals.fetch_add(1, Relaxed);
        }
        admits
    }

    pub fn take_refusals(&self) -> u64 {
        self.refusals.swap(0, Relaxed) as u64
    }

    fn allowance(&self) -> usize {
        let limit @ 1.. = self.limit.load(Relaxed) else { return usize::MAX };
        let others = NODE_MEBIBYTES.load(Relaxed) - (self.bytes.load(Relaxed) >> 20) as isize;
        limit.min(share(NODE_LIMIT.load(Relaxed), (others.max(0) as usize) << 20))
    }

    fn add(&self, bytes: isize) {
        let before = self.bytes.fetch_add(bytes as usize, Relaxed) as isize;
        let change = ((before + bytes) >> 20) - (before >> 20);
        if change != 0 && !std::ptr::eq(self, Self::of(0)) {
            NODE_MEBIBYTES.fetch_add(change, Relaxed);
        }
    }
}

/// Half of what the others leave, so that each sandbox which floods leaves some for the next.
fn share(node_limit: usize, others: usize) -> usize {
    (node_limit.saturating_sub(others) / 2).max(LEAST_SHARE)
}

/// With room for the note. `None` if that is too large.
fn padded(layout: Layout) -> Option<Layout> {
    if is_counted(layout.size()) {
        Layout::from_size_align(layout.size() + size_of::<u16>(), layout.align()).ok()
    } else {
        Some(layout)
    }
}

fn is_counted(size: usize) -> bool {
    size >= MIN_COUNTED_BYTES && size != TLS_BUFFER_BYTES
}

/// # Safety
/// `block` is null, or was made with the padded layout for `size`.
unsafe fn charge(block: *mut u8, size: usize) -> *mut u8 {
    if is_counted(size) && !block.is_null() {
        // SAFETY: the padding is there.
        unsafe { block.add(size).cast::<u16>().write_unaligned(OWN.get()) };
        Account::of_this_thread().add(size as isize);
    }
    block
}

/// # Safety
/// `block` has been through [`charge`] with this size.
unsafe fn account_of(block: *mut u8, size: usize) -> Option<&'static Account> {
    // SAFETY: the note was written, and lies beyond what the block's user may touch.
    let note = || unsafe { block.add(size).cast::<u16>().read_unaligned() };
    is_counted(size).then(|| Account::of(note().into()))
}

// SAFETY: every block comes from `A` and goes back to it under the same, padded, layout.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Metered<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(whole) = padded(layout) else { return std::ptr::null_mut() };
        // SAFETY: the size is not zero, by the caller's word.
        unsafe { charge(self.0.alloc(whole), layout.size()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(whole) = padded(layout) else { return std::ptr::null_mut() };
        // SAFETY: the size is not zero, by the caller's word.
        unsafe { charge(self.0.alloc_zeroed(whole), layout.size()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block was made here with this layout, so it could be padded.
        unsafe {
            if let Some(account) = account_of(block, layout.size()) {
                account.add(-(layout.size() as isize));
            }
            self.0.dealloc(block, padded(layout).unwrap_unchecked());
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let whole = Layout::from_size_align(size, layout.align()).ok().and_then(padded);
        let Some(whole) = whole else { return std::ptr::null_mut() };
        // SAFETY: as in `dealloc`. After a failure the old block stands, and so does its charge.
        unsafe {
            let before = account_of(block, layout.size());
            let moved = self.0.realloc(block, padded(layout).unwrap_unchecked(), whole.size());
            if let Some(account) = before.filter(|_| !moved.is_null()) {
                account.add(-(layout.size() as isize));
            }
            charge(moved, size)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_that_floods_leaves_half_of_the_rest_and_none_gets_nothing() {
        let shares = [0, 512, 768, 1020, 2000].map(|others| share(1 << 30, others << 20) >> 20);
        assert_eq!(shares, [512, 256, 128, 8, 8]);
    }

    #[test]
    fn a_block_stays_with_its_account_whichever_thread_resizes_or_frees_it() {
        let heap = Metered(std::alloc::System);
        let layout = |size| Layout::from_size_align(size, 8).unwrap();
        let held = || [7, 8].map(|sandbox| Account::of(sandbox).bytes.load(Relaxed));
        // SAFETY: each block is used within its size, and given back under its layout.
        unsafe {
            Account::charge_this_thread_to(7);
            let (kept, small) = (heap.alloc_zeroed(layout(1000)), heap.alloc(layout(100)));
            let grown = heap.realloc(small, layout(100), 5000);
            grown.write_bytes(0xff, 5000);
            assert_eq!(held(), [6000, 0]);
            Account::charge_this_thread_to(8);
            let shrunk = heap.realloc(grown, layout(5000), 600);
            assert_eq!((held(), *shrunk.add(599)), ([1000, 600], 0xff));
            heap.dealloc(kept, layout(1000));
            heap.dealloc(heap.realloc(shrunk, layout(600), 8), layout(8));
        }
        assert_eq!(held(), [0, 0]);
    }
}
