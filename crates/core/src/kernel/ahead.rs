//! Fetching the next block of samples from memory while the kernels work on this one.

use std::cell::Cell;

/// Vector multiply-adds in the time that one core takes to get a cache line from memory.
const WORK_PER_LINE: usize = 24;
const LINE: usize = 64;

/// The addresses that are still to be fetched. They are never read, so they need not stay valid.
#[derive(Debug, Default)]
pub(super) struct Ahead {
    next: Cell<usize>,
    end: usize,
}

impl Ahead {
    pub fn of(bytes: &[u8]) -> Self {
        Self { next: bytes.as_ptr().addr().into(), end: bytes.as_ptr_range().end.addr() }
    }

    /// Asks for as much as can arrive during so many vector multiply-adds.
    #[inline(always)]
    pub fn fetch(&self, work: usize) {
        let (mut next, end) =
            (self.next.get(), self.end.min(self.next.get() + work.div_ceil(WORK_PER_LINE) * LINE));
        while next < end {
            #[cfg(target_arch = "x86_64")]
            #[allow(unsafe_code, reason = "it hides a third of a pass over small samples")]
            // SAFETY: a prefetch cannot fault, and every x86-64 has it.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(next));
            }
            next += LINE;
        }
        self.next.set(next);
    }
}
