//! Scaled dot-product attention in tiles.
//!
//! A *block* is as many queries of one head as a tile is wide. A task passes a few blocks over the keys, which it takes a
//! few at a time. Each block carries the softmax along: each query has its largest score and its sum so far, and its
//! result is rescaled when the largest grows. So the scores never leave the first-level cache.
//!
//! A block works on transposes, with a query in each lane. The keys and the values are then the left sides of both
//! products, which need no packing, and the softmax needs no sums across lanes.

use std::ops::Range;

use smallvec::SmallVec;

use crate::epilogue::Epilogue;
use crate::math::{self, vanishing_exp_lanes};
use crate::matmul::matmul;
use crate::matrix::Matrix;
use crate::parallel::{SharedSlice, parallel_for, share, task_count};
use crate::product::{Packing, Runs};
use crate::scratch::Scratch;
use crate::simd::{Simd, dispatch};
use crate::tile::{Grid, TILE_ROWS, Target, each};

/// The keys whose scores are held at once.
const KEYS_AT_ONCE: usize = 16 * TILE_ROWS;
/// The most queries in a task. They share the cost of fetching the keys and the values.
const QUERIES_AT_ONCE: usize = 256;
/// With no more queries than this, most lanes would be empty, so each query is computed by itself.
const FEW_QUERIES: usize = 3;

/// A matrix for each head of each sequence, with a row for each token.
pub struct Heads<'a> {
    pub data: &'a [f32],
    /// Where each matrix starts. Heads that share their keys and values start at the same place.
    pub starts: Vec<usize>,
    pub tokens: usize,
    pub width: usize,
    /// The distance from one token to the next. It is zero if they are all alike.
    pub stride: usize,
}

impl<'a> Heads<'a> {
    fn matrix(&self, head: usize, tokens: Range<usize>) -> Matrix<'a> {
        let data = self.data.get(self.starts[head] + tokens.start * self.stride..).unwrap_or_default();
        Matrix::strided(data, tokens.len(), self.width, self.stride)
    }

    fn row(&self, head: usize, token: usize) -> &'a [f32] {
        &self.data[self.starts[head] + token * self.stride..][..self.width]
    }

    /// Whether some rows of a head are all alike.
    fn repeats(&self, head: usize, mut tokens: Range<usize>) -> bool {
        let first = self.row(head, tokens.start);
        let bytes = bytemuck::cast_slice::<f32, u8>;
        self.stride == 0 || tokens.all(|token| bytes(self.row(head, token)) == bytes(first))
    }
}

/// `softmax(scale * queries * keysᵀ + mask) * values` for each head. A query that may see no key gives zeros.
pub struct Attention<'a> {
    pub queries: Heads<'a>,
    pub keys: Heads<'a>,
    pub values: Heads<'a>,
    /// It has a row for each query and a column for each key.
    pub mask: Option<Heads<'a>>,
    /// The number of heads in a sequence.
    pub heads: usize,
    pub scale: f32,
    /// If positive, a hyperbolic tangent limits the scores to this.
    pub softcap: f32,
    /// The keys that a sequence's query may see, leaving the mask aside. Neither end moves back for a later query.
    pub visible: &'a (dyn Fn(usize, usize) -> Range<usize> + Sync),
}

impl Attention<'_> {
    /// Writes `[sequences, heads, tokens, width]`, or with `tokens_first` `[sequences, tokens, heads, width]`.
    pub fn run(&self, output: &mut [f32], tokens_first: bool) {
        let Heads { tokens, width: depth, .. } = self.queries;
        let Heads { tokens: key_count, width, .. } = self.values;
        let all_heads = self.queries.starts.len();
        assert!(self.keys.tokens == key_count && self.keys.width == depth, "the keys do not fit");
        assert!(all_heads.is_multiple_of(self.heads) && output.len() == all_heads * tokens * width);
        if output.is_empty() {
            return;
        }
        let packing = Packing::current();
        let vectors = tokens.div_ceil(packing.lanes);
        let blocks = packing.panels(tokens);
        let cost = (all_heads * tokens).saturating_mul(key_count).saturating_mul(4 + (depth + width) / 4);
        let groups = tokens.div_ceil(QUERIES_AT_ONCE).max(task_count(cost).div_ceil(all_heads)).min(blocks);
        let items = all_heads * groups;
        // Causal groups differ in cost, so each is a task of its own.
        let tasks = if task_count(cost) > 1 { items } else { 1 };
        let output = SharedSlice::new(output);
        let run_item = |item: usize| {
            let head = item / groups;
            let (first, stride) = if tokens_first {
                ((head - head % self.heads) * tokens + head % self.heads, self.heads * width)
            } else {
                (head * tokens, width)
            };
            let row = |token: usize| output.at(first * width + token * stride);
            let mut group = SmallVec::<[Block; 4]>::new();
            for own in share(blocks, groups, item % groups).map(|block| share(vectors, blocks, block)) {
                let own = own.start * packing.lanes..tokens.min(own.end * packing.lanes);
                if own.len() > FEW_QUERIES && depth > 0 {
                    group.push(Block::new(self, packing, head, own));
                    continue;
                }
                for token in own {
                    // SAFETY: the output was checked, and these rows of this head belong to this item alone.
                    self.run_one(head, token, unsafe { std::slice::from_raw_parts_mut(row(token), width) });
                }
            }
            self.pass_over_keys(head, &mut group);
            // Scratch memory goes back in the order in which the next item will ask for it.
            while let Some(mut block) = group.pop() {
                // SAFETY: as above.
                unsafe { block.finish(row(block.tokens.start), stride) };
            }
        };
        parallel_for(tasks, |task| share(items, tasks, task).for_each(run_item));
    }

    /// Shows consecutive blocks of one head all the keys that they may see.
    fn pass_over_keys(&self, head: usize, blocks: &mut [Block]) {
        let (Some(first), Some(last)) = (blocks.first(), blocks.last()) else { return };
        let visible = first.seen_by_any.start..last.seen_by_any.end;
        let depth = self.keys.width;
        let width = self.values.width;
        let mut memory = Scratch::new(KEYS_AT_ONCE * (depth + width + first.packing.width));
        let (own_keys, rest) = memory.split_at_mut(KEYS_AT_ONCE * depth);
        let (own_values, scores) = rest.split_at_mut(KEYS_AT_ONCE * width);
        let parts = visible.len().div_ceil(KEYS_AT_ONCE);
        for part in 0..parts {
            let strips = share(visible.len().div_ceil(TILE_ROWS), parts, part);
            let start = visible.start + strips.start * TILE_ROWS;
            let tokens = start..visible.end.min(visible.start + strips.end * TILE_ROWS);
            let mut keys = self.keys.matrix(head, tokens.clone());
            let mut values = self.values.matrix(head, tokens.clone()).transposed();
            // Tokens often lie so far apart that they fall into the same few sets of the cache.
            if blocks.len() > 1 {
                keys.copy_to(own_keys, depth);
                values.copy_to(own_values, tokens.len());
                keys = Matrix::new(own_keys, tokens.len(), depth);
                values = Matrix::new(own_values, width, tokens.len());
            }
            for block in &mut *blocks {
                let own = start.max(block.seen_by_any.start)..tokens.end.min(block.seen_by_any.end);
                if !own.is_empty() {
                    let within = own.start - start..own.end - start;
                    block.add(own, keys.part(within.clone(), 0..depth), values.part(0..width, within), scores);
                }
            }
        }
    }

    fn visible_keys(&self, head: usize, token: usize) -> Range<usize> {
        let keys = (self.visible)(head / self.heads, token);
        assert!(keys.start <= keys.end && keys.end <= self.keys.tokens);
        keys
    }

    fn cap(&self, scores: &mut [f32]) {
        if self.softcap > 0.0 {
            scores.iter_mut().for_each(|score| *score /= self.softcap);
            math::tanh_in_place(scores);
            scores.iter_mut().for_each(|score| *score *= self.softcap);
        }
    }

    fn run_one(&self, head: usize, token: usize, result: &mut [f32]) {
        let keys = self.visible_keys(head, token);
        let mut scores = Scratch::new(keys.len());
        let scaled = Epilogue { alpha: self.scale, ..Epilogue::default() };
        let query = self.queries.matrix(head, token..token + 1);
        matmul(query, self.keys.matrix(head, keys.clone()).transposed(), &mut scores, keys.len(), &scaled);
        self.cap(&mut scores);
        if let Some(mask) = &self.mask {
            math::axpy(1.0, &mask.row(head, token)[keys.clone()], &mut scores);
        }
        if scores.iter().all(|&score| score == f32::NEG_INFINITY) {
            return result.fill(0.0);
        }
        math::softmax_in_place(&mut scores, keys.len());
        let weights = Matrix::new(&scores, 1, keys.len());
        matmul(weights, self.values.matrix(head, keys), result, result.len(), &Epilogue::default());
    }
}

/// Some queries of one head, one in each lane of a panel.
struct Block<'a> {
    attention: &'a Attention<'a>,
    packing: Packing,
    head: usize,
    tokens: Range<usize>,
    /// The number of queries, with those that fill the last vector.
    lanes: usize,
    /// The keys that some of the queries may see, and those that all may, leaving the mask aside.
    seen_by_any: Range<usize>,
    seen_by_all: Range<usize>,
    /// The mask, and whether it is the same for all the queries.
    mask: Option<(&'a Heads<'a>, bool)>,
    /// The queries, their results, their largest scores and their sums.
    memory: Scratch,
}

impl<'a> Block<'a> {
    fn new(attention: &'a Attention<'a>, packing: Packing, head: usize, tokens: Range<usize>) -> Self {
        let lanes = packing.padded(tokens.len());
        let first = attention.visible_keys(head, tokens.start);
        let last = attention.visible_keys(head, tokens.end - 1);
        let mut memory = Scratch::new((attention.queries.width + attention.values.width + 2) * lanes);
        let [queries, results, largest, sums] = Self::parts(attention, lanes, &mut memory);
        packing.pack(attention.queries.matrix(head, tokens.clone()).transposed(), queries);
        dispatch!(packing.set, |_simd| queries.iter_mut().for_each(|query| *query *= attention.scale));
        results.fill(0.0);
        largest.fill(f32::MIN);
        sums.fill(0.0);
        let mask = attention.mask.as_ref().map(|mask| (mask, mask.repeats(head, tokens.clone())));
        let seen_by_any = first.start..last.end;
        let seen_by_all = last.start..first.end;
        Self { attention, packing, head, tokens, lanes, seen_by_any, seen_by_all, mask, memory }
    }

    fn parts<'m>(attention: &Attention, lanes: usize, memory: &'m mut [f32]) -> [&'m mut [f32]; 4] {
        let (queries, rest) = memory.split_at_mut(attention.queries.width * lanes);
        let (results, rest) = rest.split_at_mut(attention.values.width * lanes);
        let (largest, sums) = rest.split_at_mut(lanes);
        [queries, results, largest, sums]
    }

    /// Takes in the keys of some tokens, and their values, which are transposed.
    fn add(&mut self, tokens: Range<usize>, keys: Matrix, values: Matrix, scores: &mut [f32]) {
        let Self { attention, packing, lanes, .. } = *self;
        if self.mask.is_some_and(|(mask, repeats)| self.hides_all(mask, repeats, tokens.clone())) {
            return;
        }
        let scores = &mut scores[..tokens.len() * lanes];
        Self::multiply(packing, keys, &self.memory, scores, false);
        attention.cap(scores);
        if let Some((mask, repeats)) = self.mask {
            self.add_mask(mask, repeats, tokens.clone(), scores);
        }
        if tokens.start < self.seen_by_all.start || tokens.end > self.seen_by_all.end {
            self.hide_invisible(tokens, scores);
        }
        let [_, results, largest, sums] = Self::parts(attention, lanes, &mut self.memory);
        dispatch!(packing.set, |simd| advance_softmax(simd, scores, largest, sums, results));
        Self::multiply(packing, values, scores, results, true);
    }

    /// # Safety
    /// Row `r` of the block's results must be writable at `target + r * stride`.
    unsafe fn finish(&mut self, target: *mut f32, stride: usize) {
        let [_, results, _, sums] = Self::parts(self.attention, self.lanes, &mut self.memory);
        dispatch!(self.packing.set, |simd| normalize(simd, results, sums));
        let results = Matrix::strided(results, self.attention.values.width, self.tokens.len(), self.lanes);
        // SAFETY: this is the caller's promise.
        unsafe { results.transposed().write(target, stride) };
    }

    /// Writes `left * panel` to `output`, or adds it.
    fn multiply(packing: Packing, left: Matrix, panel: &[f32], output: &mut [f32], adds: bool) {
        let lanes = output.len() / left.rows;
        let panel = &panel[..left.columns * lanes];
        let (row_step, step) = if left.column_major { (1, left.stride) } else { (left.stride, 1) };
        let rows = Grid::rows(output.as_mut_ptr(), lanes);
        let mut target = Target::new(rows, 0..left.rows, 0..lanes, &Epilogue::default());
        target.addend = adds.then_some((rows, 1.0));
        let runs = Runs { step, ..Runs::contiguous(left.columns) };
        // SAFETY: a matrix lies within its slice, and the output has its rows.
        unsafe { packing.multiply(Grid::rows(left.data.as_ptr(), row_step), runs, panel, &target) };
    }

    fn hides_all(&self, mask: &Heads, repeats: bool, keys: Range<usize>) -> bool {
        let hides =
            |token: usize| mask.row(self.head, token)[keys.clone()].iter().all(|&term| term == f32::NEG_INFINITY);
        if repeats { hides(self.tokens.start) } else { self.tokens.clone().rev().all(hides) }
    }

    fn add_mask(&self, mask: &Heads, repeats: bool, keys: Range<usize>, scores: &mut [f32]) {
        if repeats {
            let terms = &mask.row(self.head, self.tokens.start)[keys];
            for (scores, term) in scores.chunks_mut(self.lanes).zip(terms).filter(|(_, term)| **term != 0.0) {
                scores.iter_mut().for_each(|score| *score += term);
            }
            return;
        }
        let mut terms = Scratch::new(scores.len());
        let part = mask.matrix(self.head, self.tokens.clone()).part(0..self.tokens.len(), keys);
        self.packing.pack(part.transposed(), &mut terms);
        math::axpy(1.0, &terms, scores);
    }

    fn hide_invisible(&self, keys: Range<usize>, scores: &mut [f32]) {
        for (lane, token) in self.tokens.clone().enumerate() {
            let visible = self.attention.visible_keys(self.head, token);
            let before = keys.start..visible.start.min(keys.end);
            let after = visible.end.max(keys.start)..keys.end;
            before.chain(after).for_each(|key| scores[(key - keys.start) * self.lanes + lane] = f32::NEG_INFINITY);
        }
    }
}

/// Turns scores into weights that are relative to each query's largest score so far, and rescales what came before.
#[inline(always)]
fn advance_softmax<S: Simd>(simd: S, scores: &mut [f32], largest: &mut [f32], sums: &mut [f32], results: &mut [f32]) {
    match largest.len() / S::LANES {
        1 => advance_softmax_of::<S, 1>(simd, scores, largest, sums, results),
        2 => advance_softmax_of::<S, 2>(simd, scores, largest, sums, results),
        3 => advance_softmax_of::<S, 3>(simd, scores, largest, sums, results),
        _ => advance_softmax_of::<S, 4>(simd, scores, largest, sums, results),
    }
}

#[inline(always)]
fn advance_softmax_of<S: Simd, const VECTORS: usize>(
    simd: S,
    scores: &mut [f32],
    largest: &mut [f32],
    sums: &mut [f32],
    results: &mut [f32],
) {
    const FOUR: usize = 4;
    let lanes = VECTORS * S::LANES;
    let mut most = [simd.zero(); VECTORS];
    each!(v in VECTORS, most[v] = simd.read(&largest[v * S::LANES..]));
    let before = most;
    for row in scores.chunks_exact(lanes) {
        each!(v in VECTORS, most[v] = simd.max(simd.read(&row[v * S::LANES..]), most[v]));
    }

    let mut factors = most;
    let mut totals = most;
    each!(v in VECTORS, {
        [factors[v]] = vanishing_exp_lanes(simd, [simd.sub(before[v], most[v])]);
        totals[v] = simd.mul(simd.read(&sums[v * S::LANES..]), factors[v]);
    });
    for row in results.chunks_exact_mut(lanes) {
        each!(v in VECTORS, {
            let result = &mut row[v * S::LANES..];
            simd.write(result, simd.mul(simd.read(result), factors[v]));
        });
    }
    // Two rows at a time give the exponentials enough independent work.
    let mut pairs = scores.chunks_exact_mut(2 * lanes);
    for rows in &mut pairs {
        for v in 0..VECTORS.div_ceil(2) {
            let columns = [2 * v, (2 * v + 1).min(VECTORS - 1)];
            let mut weights = [simd.zero(); 4];
            each!(i in FOUR, {
                let column = columns[i % 2];
                weights[i] = simd.sub(simd.read(&rows[i / 2 * lanes + column * S::LANES..]), most[column]);
            });
            let weights = vanishing_exp_lanes(simd, weights);
            each!(i in FOUR, if 2 * v + i % 2 < VECTORS {
                let column = columns[i % 2];
                simd.write(&mut rows[i / 2 * lanes + column * S::LANES..], weights[i]);
                totals[column] = simd.add(totals[column], weights[i]);
            });
        }
    }
    for (v, score) in pairs.into_remainder().chunks_exact_mut(S::LANES).enumerate().take(VECTORS) {
        let [weight] = vanishing_exp_lanes(simd, [simd.sub(simd.read(score), most[v])]);
        simd.write(score, weight);
        totals[v] = simd.add(totals[v], weight);
    }
    each!(v in VECTORS, {
        simd.write(&mut largest[v * S::LANES..], most[v]);
        simd.write(&mut sums[v * S::LANES..], totals[v]);
    });
}

/// Divides each query's results by its sum. That is at least one, unless the query saw no key.
#[inline(always)]
fn normalize<S: Simd>(simd: S, results: &mut [f32], sums: &[f32]) {
    for lane in (0..sums.len()).step_by(S::LANES) {
        let sum = simd.read(&sums[lane..]);
        let factor = simd.div(simd.splat(1.0), sum);
        for row in results.chunks_exact_mut(sums.len()) {
            let result = simd.mul(simd.read(&row[lane..]), factor);
            simd.write(&mut row[lane..], simd.select_less(sum, simd.splat(0.5), simd.zero(), result));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, check};

    fn by_plain_loops(attention: &Attention, head: usize, token: usize) -> Vec<f32> {
        let score = |key: usize| {
            let pairs = attention.queries.row(head, token).iter().zip(attention.keys.row(head, key));
            let product = f64::from(attention.scale) * pairs.map(|(q, k)| f64::from(q * k)).sum::<f64>();
            let cap = f64::from(attention.softcap);
            let capped = if cap > 0.0 { (product / cap).tanh() * cap } else { product };
            capped + attention.mask.as_ref().map_or(0.0, |mask| mask.row(head, token)[key].into())
        };
        let powers: Vec<_> = attention.visible_keys(head, token).map(|key| (key, score(key).exp())).collect();
        let total = powers.iter().map(|(_, power)| power).sum::<f64>().max(f64::MIN_POSITIVE);
        let term =
            |column: usize, &(key, power): &(usize, f64)| power * f64::from(attention.values.row(head, key)[column]);
        let result = |column: usize| powers.iter().map(|power| term(column, power)).sum::<f64>() / total;
        (0..attention.values.width).map(|column| result(column) as f32).collect()
    }

    #[test]
    fn matches_plain_loops() {
        check(60, |random| {
            let [sequences, heads] = [(); 2].map(|()| random.size(1..=2));
            let tokens = random.pick(&[0, 0, 14, 62]) + random.size(1..=6);
            let keys = random.pick(&[0, 10, 92, 200]) + random.size(0..=6);
            let [depth, width] = [(); 2].map(|()| random.pick(&[1, 7, 16, 33]));
            let all = sequences * heads;
            let data = random.values(all * (tokens + keys) * 40);
            let interleaved = |tokens: usize, width: usize, first: usize| Heads {
                data: &data[first..],
                starts: (0..all).map(|head| head * 35).collect(),
                tokens,
                width,
                stride: all * 35,
            };
            let hidden = random.pick(&[-1.0, 0.0, 0.98]);
            let hide = |term: f32| if term < hidden { f32::NEG_INFINITY } else { 20.0 * term };
            let terms: Vec<_> = random.values(tokens * keys).into_iter().map(hide).collect();
            let stride = random.pick(&[0, keys]);
            let mask = Heads { data: &terms, starts: vec![0; all], tokens, width: keys, stride };
            let [before, after] = [(); 2].map(|()| random.pick(&[0, 20, 1000, 1000]));
            let attention = Attention {
                queries: interleaved(tokens, depth, 0),
                keys: interleaved(keys, depth, 1),
                values: interleaved(keys, width, 2),
                mask: random.pick(&[false, true]).then_some(mask),
                heads,
                scale: random.pick(&[0.2, 3.0]),
                softcap: random.pick(&[0.0, 0.0, 1.5]),
                visible: &|sequence, token| keys.min(token.saturating_sub(before))..keys.min(token + sequence + after),
            };

            let tokens_first = random.pick(&[false, true]);
            let mut found = vec![f32::NAN; all * tokens * width];
            attention.run(&mut found, tokens_first);
            for (row, found) in found.chunks(width).enumerate() {
                let (head, token) = if tokens_first {
                    (row / (heads * tokens) * heads + row % heads, row / heads % tokens)
                } else {
                    (row / tokens, row % tokens)
                };
                assert_close(found, &by_plain_loops(&attention, head, token));
            }
        });
    }
}
