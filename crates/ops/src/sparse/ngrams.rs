//! Counts the n-grams of a vocabulary in sequences of ids, as ONNX's `TfIdfVectorizer` does.

use std::collections::HashMap;

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims};

use crate::support::imported::declare_onnx;

/// No vocabulary has more columns.
const MAX_COLUMNS: usize = 1 << 30;

#[derive(Arguments)]
struct TfIdfVectorizer {
    /// `TF` gives the counts, `TFIDF` those times the weights, and `IDF` the weight of whatever occurs.
    mode: String,
    min_gram_length: usize,
    max_gram_length: usize,
    /// The most ids that may lie between two neighbours of an n-gram.
    max_skip_count: usize,
    /// The ids of all 1-grams, then those of all 2-grams, and so on.
    pool_int64s: Vec<i64>,
    /// Where the n-grams of each length start in the pool.
    ngram_counts: Vec<usize>,
    /// Each n-gram's column.
    ngram_indexes: Vec<usize>,
    /// Each column's weight. The default is one.
    weights: Vec<f32>,
}

impl TfIdfVectorizer {
    fn columns(&self) -> Result<usize> {
        match self.ngram_indexes.iter().max() {
            Some(&last) if last < MAX_COLUMNS => Ok(last + 1),
            last => fail!("the last column is {last:?}, but one below {MAX_COLUMNS} is wanted"),
        }
    }

    fn output_dims(&self, dims: &[Dim]) -> Result<Dims> {
        ensure!(matches!(dims.len(), 1 | 2), "the input is {dims:?}, but a vector or a matrix is wanted");
        Ok(dims[..dims.len() - 1].iter().copied().chain([self.columns()?.into()]).collect())
    }

    /// The column of each n-gram.
    fn vocabulary(&self) -> Result<HashMap<&[i64], usize>> {
        let ends = self.ngram_counts.iter().skip(1).copied().chain([self.pool_int64s.len()]);
        let mut grams = Vec::new();
        for (length, (&start, end)) in (1..).zip(self.ngram_counts.iter().zip(ends)) {
            let Some(ids) = self.pool_int64s.get(start..end).filter(|ids| ids.len() % length == 0) else {
                fail!("ngram_counts is {:?}, which does not fit {} ids", self.ngram_counts, self.pool_int64s.len())
            };
            grams.extend(ids.chunks(length));
        }
        let columns = &self.ngram_indexes;
        ensure!(grams.len() == columns.len(), "there are {} n-grams, but {} columns", grams.len(), columns.len());
        Ok(grams.into_iter().zip(columns.iter().copied()).collect())
    }

    fn count(&self, ids: &[i64], vocabulary: &HashMap<&[i64], usize>, counts: &mut [f32]) {
        let mut gram = Vec::new();
        for length in self.min_gram_length.max(1)..=self.max_gram_length.min(self.ngram_counts.len()) {
            // A single id has no gaps, and must be counted once.
            let most_skipped = if length == 1 { 0 } else { self.max_skip_count.min(ids.len()) };
            for step in 1..=most_skipped + 1 {
                for window in ids.windows((length - 1) * step + 1) {
                    gram.clear();
                    gram.extend(window.iter().step_by(step));
                    if let Some(&column) = vocabulary.get(&gram[..]) {
                        counts[column] += 1.0;
                    }
                }
            }
        }
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (most, weights) = match self.mode.as_str() {
            "TF" => (f32::INFINITY, &[][..]),
            "IDF" => (1.0, &self.weights[..]),
            "TFIDF" => (f32::INFINITY, &self.weights[..]),
            other => fail!("the mode is {other:?}, but TF, IDF or TFIDF is wanted"),
        };
        let columns = self.columns()?;
        ensure!(
            weights.is_empty() || weights.len() >= columns,
            "{} weights do not fit {columns} columns",
            weights.len()
        );
        let vocabulary = self.vocabulary()?;
        let ids = call.integers(0)?;
        let y = call.output::<f32>(0, self.output_dims(call.dims(0)?)?)?;
        y.fill(0.0);
        let length = call.shape(0)?.last().copied().unwrap_or(0);
        for (ids, counts) in ids.chunks(length.max(1)).zip(y.chunks_mut(columns)) {
            self.count(ids, &vocabulary, counts);
            for (column, count) in counts.iter_mut().enumerate() {
                *count = count.min(most) * weights.get(column).unwrap_or(&1.0);
            }
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<TfIdfVectorizer>(ops, "TfIdfVectorizer", "ids")
        .shape(|op, facts| facts.set(0, DType::F32, op.output_dims(facts.dims(0)?)?))
        .run(TfIdfVectorizer::run)
        .example(|example| {
            let ids = example.values(&[2, 4], &[1i64, 2, 1, 3, 3, 3, 1, 2]).with("mode", "TFIDF");
            let lengths = ids.with("min_gram_length", 1).with("max_gram_length", 2).with("max_skip_count", 1);
            let grams = lengths.with("pool_int64s", [1, 3, 1, 2, 3, 1]).with("ngram_counts", [0, 2]);
            grams.with("ngram_indexes", [0, 1, 3, 2]).with("weights", [0.5f32, 1.0, 2.0, 3.0])
        });
}
