//! The register tile: up to six rows of a few vectors, which a [`Reduction`] fills and the epilogue stores.
//!
//! On AVX2 a full tile is 6 x 16 values in twelve registers. That is enough independent sums to keep both FMA units
//! busy, and leaves two registers for a row of weights and two for inputs. Each row has pointers of its own, so a
//! tile can run on from one line of an image into the next.

use std::ops::Range;

use crate::epilogue::{Activation, Epilogue, Residual};
use crate::simd::{Simd, enter};

pub(crate) const TILE_ROWS: usize = 6;
/// The length of a cache line, in values.
pub(crate) const CACHE_LINE: usize = 16;

/// The addresses of rows that are arranged in lines, like the pixels of an image.
///
/// The arithmetic wraps, since the origin of a padded image lies outside its buffer.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub start: *const f32,
    pub line_step: usize,
    pub step: usize,
}

impl Grid {
    /// The rows of a matrix, as one line.
    pub(crate) fn rows(start: *const f32, step: usize) -> Self {
        Self { start, line_step: 0, step }
    }

    #[inline]
    pub(crate) fn at(self, line: usize, position: usize) -> *const f32 {
        self.start.wrapping_add(line.wrapping_mul(self.line_step).wrapping_add(position.wrapping_mul(self.step)))
    }

    /// A tile's worth of rows within one line.
    #[inline]
    fn following(self, line: usize, position: usize) -> Inputs {
        let first = self.at(line, position);
        std::array::from_fn(|row| first.wrapping_add(row.wrapping_mul(self.step)))
    }

    #[inline]
    pub(crate) fn shifted(self, offset: usize) -> Self {
        Self { start: self.start.wrapping_add(offset), ..self }
    }
}

/// `lines * width` rows of `columns` results, and how to finish them.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub lines: usize,
    pub width: usize,
    pub columns: usize,
    pub output: Grid,
    pub alpha: f32,
    pub scale: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    /// Rows to add, and their factor. They may be the output's own.
    pub addend: Option<(Grid, f32)>,
    pub activation: Activation<'a>,
}

impl<'a> Target<'a> {
    /// One line of results: the given rows and columns of a matrix that `epilogue` was checked against.
    /// `output` points to the first of them.
    pub(crate) fn new(output: Grid, rows: Range<usize>, columns: Range<usize>, epilogue: &Epilogue<'a>) -> Self {
        let addend = match epilogue.residual {
            Residual::None => None,
            Residual::Output { beta } => Some((output, beta)),
            Residual::Values { data, stride } => {
                Some((Grid::rows(data.as_ptr(), stride).shifted(rows.start * stride + columns.start), 1.0))
            }
        };
        Self {
            lines: 1,
            width: rows.len(),
            columns: columns.len(),
            output,
            alpha: epilogue.alpha,
            scale: epilogue.scale.map(|scale| &scale[columns.clone()]),
            bias: epilogue.bias.map(|bias| &bias[columns.clone()]),
            addend,
            activation: epilogue.activation.columns(columns),
        }
    }

    fn map_grids(self, change: impl Fn(Grid) -> Grid) -> Self {
        Self { output: change(self.output), addend: self.addend.map(|(grid, beta)| (change(grid), beta)), ..self }
    }

    /// Breaks a single line into lines of `width` rows.
    pub(crate) fn folded(self, width: usize) -> Self {
        Self {
            lines: self.width / width,
            width,
            ..self.map_grids(|grid| Grid { line_step: width * grid.step, ..grid })
        }
    }

    /// `counts` lines and positions, which start at `first` and lie `steps` apart.
    pub(crate) fn lattice(self, first: [usize; 2], steps: [usize; 2], counts: [usize; 2]) -> Self {
        let pick = |grid: Grid| Grid {
            start: grid.at(first[0], first[1]),
            line_step: grid.line_step.wrapping_mul(steps[0]),
            step: grid.step.wrapping_mul(steps[1]),
        };
        Self { lines: counts[0], width: counts[1], ..self.map_grids(pick) }
    }

    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        Self {
            columns: columns.len(),
            scale: self.scale.map(|scale| &scale[columns.clone()]),
            bias: self.bias.map(|bias| &bias[columns.clone()]),
            activation: self.activation.columns(columns.clone()),
            ..self.map_grids(|grid| grid.shifted(columns.start))
        }
    }
}

/// Computes the sums of a tile.
pub(crate) trait Reduction<S: Simd> {
    /// The width of a full tile in vectors, four at most.
    const VECTORS: usize;
    /// Whether a tile takes long enough to fetch the rows that it ends on meanwhile.
    const IS_LONG: bool;

    /// The tile that starts at `column`, of whose last vector only `last` lanes exist.
    ///
    /// # Safety
    /// All that the implementation reads for these rows and columns must be readable.
    unsafe fn reduce<const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        inputs: &[*const f32; TILE_ROWS],
        column: usize,
        last: usize,
    ) -> [[S::Vector; VECTORS]; ROWS];
}

/// The rows that a strip of tiles writes, and those that it adds to them.
#[derive(Clone, Copy)]
pub(crate) struct Pointers<const ROWS: usize = TILE_ROWS> {
    pub outputs: [*const f32; ROWS],
    pub addends: [*const f32; ROWS],
}

type Inputs = [*const f32; TILE_ROWS];

/// Computes all of `target`, a strip of rows at a time.
///
/// # Safety
/// The reduction must be able to read what it needs from each row of `input`. The rows of the target's output must be
/// writable and used by no other thread, and those of its addend readable.
pub(crate) unsafe fn sweep<S: Simd, R: Reduction<S>>(simd: S, reduction: &mut R, input: Grid, target: &Target) {
    let full_width = R::VECTORS * S::LANES;
    let full_tiles = target.columns / full_width;
    let rest = target.columns % full_width;
    let addend = target.addend.map_or(target.output, |(grid, _)| grid);
    let none = [std::ptr::null(); TILE_ROWS];
    let mut inputs = none;
    let mut pointers = Pointers { outputs: none, addends: none };
    let mut line = 0;
    let mut position = 0;
    let mut remaining = target.lines * target.width;
    while remaining > 0 {
        // The last strips share the rows evenly, since one of fewer than four rows waits on the FMA's latency.
        let rows = match remaining {
            0..=6 => remaining,
            7..=10 => remaining.div_ceil(2),
            13 => 5,
            _ => TILE_ROWS,
        };
        if position + TILE_ROWS <= target.width {
            inputs = input.following(line, position);
            pointers = Pointers {
                outputs: target.output.following(line, position),
                addends: addend.following(line, position),
            };
            position += rows;
        } else {
            for (row, start) in inputs[..rows].iter_mut().enumerate() {
                (line, position) = if position == target.width { (line + 1, 0) } else { (line, position) };
                *start = input.at(line, position);
                pointers.outputs[row] = target.output.at(line, position);
                pointers.addends[row] = addend.at(line, position);
                position += 1;
            }
        }
        remaining -= rows;

        let mut run = |vectors: usize, column: usize, tiles: usize, last: usize| {
            // SAFETY: the tiles lie within the target, which the caller vouches for.
            unsafe { choose_strip(rows, vectors)(simd, reduction, (&inputs, &pointers), target, column, tiles, last) }
        };
        if full_tiles > 0 {
            run(R::VECTORS, 0, full_tiles, S::LANES);
        }
        if rest > 0 {
            run(rest.div_ceil(S::LANES), target.columns - rest, 1, (rest - 1) % S::LANES + 1);
        }
    }
}

type Strip<S, R> = unsafe fn(S, &mut R, (&Inputs, &Pointers), &Target, usize, usize, usize);

#[inline]
fn choose_strip<S: Simd, R: Reduction<S>>(rows: usize, vectors: usize) -> Strip<S, R> {
    #[inline]
    fn with_rows<S: Simd, R: Reduction<S>, const VECTORS: usize>(rows: usize) -> Strip<S, R> {
        match rows {
            1 => strip::<S, R, 1, VECTORS>,
            2 => strip::<S, R, 2, VECTORS>,
            3 => strip::<S, R, 3, VECTORS>,
            4 => strip::<S, R, 4, VECTORS>,
            5 => strip::<S, R, 5, VECTORS>,
            _ => strip::<S, R, 6, VECTORS>,
        }
    }
    // The constant condition keeps the wide tiles from being compiled where they cannot occur.
    if const { R::VECTORS > 2 } {
        match vectors {
            3 => return with_rows::<S, R, 3>(rows),
            4 => return with_rows::<S, R, 4>(rows),
            _ => {}
        }
    }
    if vectors == 1 { with_rows::<S, R, 1>(rows) } else { with_rows::<S, R, 2>(rows) }
}

/// Computes `tiles` tiles side by side.
///
/// # Safety
/// As for [`sweep`].
unsafe fn strip<S: Simd, R: Reduction<S>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    reduction: &mut R,
    (inputs, pointers): (&Inputs, &Pointers),
    target: &Target,
    first_column: usize,
    tiles: usize,
    last: usize,
) {
    enter!(simd, {
        for tile in 0..tiles {
            let column = first_column + tile * VECTORS * S::LANES;
            // SAFETY: the caller vouches for these rows and columns.
            unsafe {
                if R::IS_LONG {
                    prefetch_rows::<S, ROWS, VECTORS>(simd, &pointers.outputs, column);
                    if target.addend.is_some() {
                        prefetch_rows::<S, ROWS, VECTORS>(simd, &pointers.addends, column);
                    }
                }
                let sums = reduction.reduce::<ROWS, VECTORS>(simd, inputs, column, last);
                finish(simd, sums, pointers, target, column, last);
            }
        }
    })
}

#[inline(always)]
fn prefetch_rows<S: Simd, const ROWS: usize, const VECTORS: usize>(simd: S, rows: &Inputs, column: usize) {
    for row in &rows[..ROWS] {
        for offset in (0..VECTORS * S::LANES).step_by(CACHE_LINE) {
            simd.prefetch(row.wrapping_add(column + offset));
        }
    }
}

/// One row of a tile.
///
/// # Safety
/// `VECTORS - 1` vectors and `last` more values must be readable.
#[inline(always)]
pub(crate) unsafe fn load_row<S: Simd, const VECTORS: usize>(
    simd: S,
    source: *const f32,
    last: usize,
) -> [S::Vector; VECTORS] {
    let mut row = [simd.zero(); VECTORS];
    for (index, vector) in row.iter_mut().enumerate() {
        // SAFETY: the caller vouches for these values.
        *vector = unsafe {
            simd.load_up_to(source.add(index * S::LANES), if index + 1 == VECTORS { last } else { S::LANES })
        };
    }
    row
}

/// Repeats a statement for each position in a tile. The indices become constants, which keeps the tile in registers.
macro_rules! each {
    ($index:ident in $count:ident, $body:expr) => {{
        #[allow(clippy::needless_range_loop)]
        for $index in 0..$count {
            $body;
        }
    }};
    ($row:ident in $rows:ident, $vector:ident in $vectors:ident, $body:expr) => {
        each!($row in $rows, each!($vector in $vectors, $body))
    };
}
pub(crate) use each;

/// Applies the epilogue and stores the tile.
///
/// # Safety
/// As for [`sweep`].
#[inline(always)]
pub(crate) unsafe fn finish<S: Simd, const ROWS: usize, const VECTORS: usize, const ROOM: usize>(
    simd: S,
    mut tile: [[S::Vector; VECTORS]; ROWS],
    pointers: &Pointers<ROOM>,
    target: &Target,
    column: usize,
    last: usize,
) {
    // SAFETY: the caller vouches for the rows, and a target's scale, bias and slopes are as long as its rows.
    unsafe {
        if target.alpha != 1.0 {
            let alpha = simd.splat(target.alpha);
            each!(r in ROWS, v in VECTORS, tile[r][v] = simd.mul(tile[r][v], alpha));
        }
        if let Some(scale) = target.scale {
            let scale = load_row::<S, VECTORS>(simd, scale.as_ptr().add(column), last);
            each!(r in ROWS, v in VECTORS, tile[r][v] = simd.mul(tile[r][v], scale[v]));
        }
        if let Some(bias) = target.bias {
            let bias = load_row::<S, VECTORS>(simd, bias.as_ptr().add(column), last);
            each!(r in ROWS, v in VECTORS, tile[r][v] = simd.add(tile[r][v], bias[v]));
        }
        if let Some((_, beta)) = target.addend {
            let beta = simd.splat(beta);
            each!(r in ROWS, {
                let addend = load_row::<S, VECTORS>(simd, pointers.addends[r].add(column), last);
                each!(v in VECTORS, tile[r][v] = simd.mul_add(addend[v], beta, tile[r][v]));
            });
        }
        match target.activation {
            Activation::None | Activation::Curve(_) => {}
            Activation::Clamp { min, max } => {
                let (min, max) = (simd.splat(min), simd.splat(max));
                each!(r in ROWS, v in VECTORS, tile[r][v] = simd.min(max, simd.max(min, tile[r][v])));
            }
            Activation::Leaky(slope) => leak(simd, &mut tile, [simd.splat(slope); VECTORS]),
            Activation::Slopes(slopes) => leak(simd, &mut tile, load_row(simd, slopes.as_ptr().add(column), last)),
        }
        if last == S::LANES {
            each!(r in ROWS, v in VECTORS, {
                simd.store(pointers.outputs[r].add(column + v * S::LANES).cast_mut(), tile[r][v])
            });
        } else {
            each!(r in ROWS, {
                let output = pointers.outputs[r].add(column).cast_mut();
                each!(v in VECTORS, if v + 1 < VECTORS { simd.store(output.add(v * S::LANES), tile[r][v]) });
                simd.store_partial(output.add((VECTORS - 1) * S::LANES), tile[r][VECTORS - 1], last);
            });
        }
        if let Activation::Curve(curve) = target.activation {
            curve.apply_to_rows(simd, &pointers.outputs[..ROWS], column..column + (VECTORS - 1) * S::LANES + last);
        }
    }
}

#[inline(always)]
fn leak<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut [[S::Vector; VECTORS]; ROWS],
    slopes: [S::Vector; VECTORS],
) {
    each!(r in ROWS, v in VECTORS, {
        tile[r][v] = simd.select_less(tile[r][v], simd.zero(), simd.mul(tile[r][v], slopes[v]), tile[r][v])
    });
}
