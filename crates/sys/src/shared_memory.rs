//! A file that is mapped by several processes, none of which trusts the others.

#![expect(unsafe_code, reason = "another process writes to this memory")]

use memmap2::{MmapOptions, MmapRaw};
use std::{
    fs::File,
    io,
    sync::{Mutex, atomic::AtomicU64},
};

/// It starts with a header of atomic words. The data after that is only ever copied in or out, so
/// no reference points at bytes that another process can change.
pub struct SharedMemory {
    mapping: MmapRaw,
    /// Keeps the threads of this process from copying at the same time.
    copying: Mutex<()>,
}

impl SharedMemory {
    pub const HEADER_BYTES: usize = 4096;

    /// `file` must have room for the header and `data_bytes`.
    pub fn map(file: &File, data_bytes: u32) -> io::Result<Self> {
        let mapping =
            MmapOptions::new().len(Self::HEADER_BYTES + data_bytes as usize).map_raw(file)?;
        Ok(Self { mapping, copying: Mutex::default() })
    }

    /// The first `N` words of the header.
    pub fn words<const N: usize>(&self) -> &[AtomicU64; N] {
        const { assert!(size_of::<[AtomicU64; N]>() <= Self::HEADER_BYTES) };
        // SAFETY: the mapping is page-aligned and long enough, and any bits are a valid atomic.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    /// # Panics
    /// If the bytes would not lie within the data.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let (shared, _alone) = (self.locate(offset, bytes.len()), crate::lock(&self.copying));
        // SAFETY: the span is inside the data, which no other thread is using.
        unsafe { shared.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// # Panics
    /// If the bytes would not lie within the data.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let (shared, _alone) = (self.locate(offset, bytes.len()), crate::lock(&self.copying));
        // SAFETY: the span is inside the data, which no other thread is using.
        unsafe { shared.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    fn locate(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset.saturating_add(length) <= self.mapping.len() - Self::HEADER_BYTES);
        self.mapping.as_mut_ptr().wrapping_add(Self::HEADER_BYTES + offset)
    }
}
