//! Hands attention's inputs to the float32 kernel, where they lie.

use std::ops::Range;

use demitasse_kernels::{self as kernels, Heads, parallel_chunks_mut, vectorized};
use demitasse_runtime::{Call, Result, ensure};
use demitasse_tensor::{Bool, DType, Dim, Extents, Tensor};

use super::{Attention, KEY_LENGTHS, MASK, PAST_LENGTH, is_given};
use crate::support::broadcast::align_numpy;
use crate::support::compose;
use crate::support::heads::head_dims;
use crate::support::rearranged::Rearranged;

fn numbers<const N: usize>(dims: &[Dim]) -> [usize; N] {
    std::array::from_fn(|axis| dims[axis].known().unwrap_or(0))
}

/// An input as `[batch, heads, tokens, width]`.
fn split_heads(input: Rearranged, heads: Option<usize>) -> Result<Rearranged> {
    let shape = input.shape();
    if shape.len() == 4 {
        return Ok(input);
    }
    let [batch, heads, tokens, width] = numbers(&head_dims(shape.dims(), heads)?);
    Ok(input.reshaped(&[batch, tokens, heads, width])?.permuted(&[0, 2, 1, 3]))
}

/// The view itself if its last two axes make matrices with contiguous rows, and otherwise a copy.
fn with_rows(view: Rearranged) -> Result<Rearranged> {
    if view.stride(2).is_some() && view.stride(3) == Some(1) { Ok(view) } else { Rearranged::new(&view.to_tensor()?) }
}

/// The matrices that each of so many heads in a batch reads. Neighbouring heads share one if there are fewer.
fn matrices(view: &Rearranged, batch: usize, heads: usize) -> Result<Heads<'_>> {
    let [_, own_heads, tokens, width] = numbers(view.shape().dims());
    let start = |index: usize| view.offset(0, index / heads) + view.offset(1, index % heads / (heads / own_heads));
    let starts = (0..batch * heads).map(start).collect();
    Ok(Heads { data: view.base().as_slice()?, starts, tokens, width, stride: view.stride(2).unwrap_or(0) })
}

/// A mask as the numbers to add, in the shape of the scores.
fn mask_terms(mask: &Tensor, scores: [usize; 4]) -> Result<Rearranged> {
    let fits = align_numpy(scores.dims(), mask.shape().dims())?.result[..] == *scores.dims();
    ensure!(fits, "the mask is {mask}, which is more than the scores {scores:?}");
    let Ok(allowed) = mask.as_slice::<Bool>() else {
        return with_rows(Rearranged::new(&mask.cast(DType::F32)?)?.broadcast(&scores));
    };
    let mut terms = Tensor::zeros(DType::F32, mask.shape())?;
    parallel_chunks_mut(terms.as_mut_slice::<f32>()?, 1, 1, |range, terms| {
        let term = |allowed: &Bool| if allowed.get() { 0.0 } else { f32::NEG_INFINITY };
        vectorized(
            #[inline(always)]
            || terms.iter_mut().zip(&allowed[range]).for_each(|(slot, allowed)| *slot = term(allowed)),
        );
    });
    with_rows(Rearranged::new(&terms)?.broadcast(&scores))
}

impl Attention {
    pub(super) fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = |input: usize| Rearranged::of(call.value(input)?, call.name(input));
        let inputs = [input(0)?, input(1)?, input(2)?];
        let [queries, keys, values] = inputs.each_ref().map(Rearranged::shape);
        let [scores, result] = self.output_dims(queries.dims(), keys.dims(), values.dims())?;
        if inputs[0].base().dtype() != DType::F32 || call.output_count() > 1 {
            return compose::run(Self::decompose, self, call);
        }
        if let Some(input) = inputs.iter().position(|input| input.base().dtype() != DType::F32) {
            return Err(call.wrong_dtype(input, &[DType::F32]));
        }
        let scores @ [batch, heads, tokens, key_count] = numbers(&scores);
        let has = |input: usize| call.dims(input).is_ok_and(is_given);
        if has(KEY_LENGTHS) {
            call.expect_shape(KEY_LENGTHS, [batch])?;
        }
        let mask = has(MASK).then(|| mask_terms(call.tensor(MASK)?, scores)).transpose()?;
        let past_length = has(PAST_LENGTH).then(|| call.scalar::<i64>(PAST_LENGTH)).transpose()?;
        let key_lengths = has(KEY_LENGTHS).then(|| call.integers(KEY_LENGTHS)).transpose()?;
        let y = call.output::<f32>(0, &result)?;
        if y.is_empty() || key_count == 0 {
            y.fill(0.0);
            return Ok(());
        }

        let [queries, keys, values] = inputs;
        let queries = with_rows(split_heads(queries, self.q_num_heads)?)?;
        let keys = with_rows(split_heads(keys, self.kv_num_heads)?)?;
        let values = with_rows(split_heads(values, self.kv_num_heads)?)?;
        let queries = matrices(&queries, batch, heads)?;
        let visible = |sequence: usize, token: usize| {
            let length = key_lengths.as_ref().map(|lengths| lengths[sequence]);
            let offset = past_length.or(length.map(|length| length.saturating_sub(tokens as i64))).unwrap_or(0);
            self.visible_keys(offset.saturating_add(token as i64), length.unwrap_or(i64::MAX).min(key_count as i64))
        };
        let attention = kernels::Attention {
            scale: self.scale.unwrap_or((queries.width as f32).sqrt().recip()),
            queries,
            keys: matrices(&keys, batch, heads)?,
            values: matrices(&values, batch, heads)?,
            mask: mask.as_ref().map(|mask| matrices(mask, batch, heads)).transpose()?,
            heads,
            softcap: self.softcap,
            visible: &visible,
        };
        attention.run(y, self.tokens_first || result.len() == 3);
        Ok(())
    }

    /// Which of the first `count` keys the query at `position` may see, leaving the mask aside.
    fn visible_keys(&self, position: i64, count: i64) -> Range<usize> {
        let first = self.left_window_size.map_or(0, |size| position.saturating_sub(size as i64));
        let last = self.right_window_size.map_or(count, |size| position.saturating_add(size as i64));
        let end = last.saturating_add(1).min(count).max(0);
        first.clamp(0, end) as usize..end as usize
    }
}
