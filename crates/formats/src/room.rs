//! Memory for libraries that abort the process when the system refuses it.

use std::collections::TryReserveError;

/// Asks for as much as the work will need, and frees it again. Another thread may still take it meanwhile.
pub(crate) fn check_room(bytes: u64) -> Result<(), TryReserveError> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(bytes.try_into().unwrap_or(usize::MAX))?;
    drop(std::hint::black_box(trial));
    Ok(())
}
