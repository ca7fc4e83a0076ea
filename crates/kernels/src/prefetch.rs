//! Fetching memory ahead of its use.

/// Asks for the first cache lines of `values`, to hide the wait for a row that was picked by an index.
///
/// The hardware follows a longer row by itself once it has seen the start.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    const LINE: usize = 64;
    const MAX_BYTES: usize = 8 * LINE;
    let start = values.as_ptr().cast::<u8>();
    let skew = start.addr() % LINE;
    for line in 0..(skew + size_of_val(values).min(MAX_BYTES)).div_ceil(LINE) {
        prefetch_line(start.wrapping_sub(skew).wrapping_add(line * LINE));
    }
}

#[inline(always)]
fn prefetch_line(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction changes no state that a program can see, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
