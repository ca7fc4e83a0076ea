//! The two layouts of a transformer's heads: `[batch, heads, tokens, width]` and `[batch, tokens, heads × width]`.

use demitasse_runtime::{Result, ensure, fail};
use demitasse_tensor::Dim;

use super::compose::Val;

/// The shape as `[batch, heads, tokens, width]`. One of three axes needs the number of heads.
pub(crate) fn head_dims(dims: &[Dim], heads: Option<usize>) -> Result<[Dim; 4]> {
    match (dims, heads) {
        (&[batch, heads, tokens, width], _) => Ok([batch, heads, tokens, width]),
        (&[batch, tokens, joined], Some(heads @ 1..)) => {
            ensure!(joined.known().is_none_or(|size| size % heads == 0), "{dims:?} cannot be cut into {heads} heads");
            Ok([batch, heads.into(), tokens, joined.offset_and_divide(0, heads)])
        }
        _ => fail!("an input has the shape {dims:?}, but 4 dimensions are wanted, or 3 and the number of heads"),
    }
}

impl Val<'_> {
    /// The value as `[batch, heads, tokens, width]`.
    pub fn split_heads(self, heads: Option<usize>) -> Result<Self> {
        match (self.rank()?, heads) {
            (4, _) => Ok(self),
            (3, Some(heads)) => Ok(self.reshape(&[0, 0, heads as i64, -1]).transpose(&[0, 2, 1, 3])),
            (rank, _) => fail!("an input has {rank} dimensions, but 4 are wanted, or 3 and the number of heads"),
        }
    }

    /// Undoes [`Self::split_heads`], if it changed `original`.
    pub(crate) fn join_heads_like(self, original: Self) -> Result<Self> {
        Ok(if original.rank()? == 3 { self.transpose(&[0, 2, 1, 3]).reshape(&[0, 0, -1]) } else { self })
    }
}
