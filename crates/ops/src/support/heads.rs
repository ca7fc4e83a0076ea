//! The two layouts of a transformer's heads: `[batch, heads, tokens, width]` and `[batch, tokens, heads × width]`.

use std::ops::Range;

use demitasse_kernels::Matrix;
use demitasse_runtime::{Result, View, ensure, fail};
use demitasse_tensor::{Dim, Extents};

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

/// A float32 tensor in either layout.
pub(crate) struct Heads<'a> {
    values: &'a [f32],
    /// As `[batch, heads, tokens, width]`.
    pub shape: [usize; 4],
    is_joined: bool,
}

impl<'a> Heads<'a> {
    pub fn new(x: View<'a, f32>, heads: Option<usize>) -> Result<Self> {
        let shape = head_dims(x.shape.dims(), heads)?.map(|size| size.known().unwrap_or(0));
        Ok(Self { values: x.data, shape, is_joined: x.shape.len() == 3 })
    }

    /// Some tokens of one head, a row for each.
    pub fn matrix(&self, sequence: usize, head: usize, tokens: Range<usize>) -> Matrix<'a> {
        let [_, heads, token_count, width] = self.shape;
        let (head_stride, token_stride) =
            if self.is_joined { (width, heads * width) } else { (token_count * width, width) };
        let start = sequence * heads * token_count * width + head * head_stride + tokens.start * token_stride;
        Matrix::strided(&self.values[start..], tokens.len(), width, token_stride)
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
