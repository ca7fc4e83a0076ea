//! A table of embeddings that is stored as a tensor train: each row is the product of one slice of each of three cores.

use demitasse_kernels::math::{axpy, dot};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim};

use super::Lengths;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, expect_vector, rows_of};

#[derive(Arguments)]
struct TTSparseLengthsSum {
    /// The number of slices in each core.
    factor_i: Vec<usize>,
    /// The other sizes follow from the cores' shapes, and are only checked.
    factor_j: Vec<usize>,
    ranks: Vec<usize>,
    emb_size: Option<usize>,
}

#[derive(Clone, Copy)]
struct Core<'a> {
    values: &'a [f32],
    slices: usize,
    /// A slice is a matrix of this shape.
    rank: usize,
    width: usize,
    /// The shape of the product up to and including this core.
    product: [usize; 2],
}

impl<'a> Core<'a> {
    fn all(call: &Call<'a>) -> Result<[Self; 3]> {
        let mut before = [1, 1];
        let mut next = |input: usize| {
            let core = call.input::<f32>(input)?;
            match *core.shape {
                [slices, rank, factor, next] if rank == before[1] && factor * next > 0 && (input < 2 || next == 1) => {
                    before = [before[0].saturating_mul(factor), next];
                    Ok(Self { values: core.data, slices, rank, width: factor * next, product: before })
                }
                _ => fail!(
                    "{:?} is {}, but [slices, {}, factor, next rank] is wanted",
                    call.name(input),
                    call.describe(input),
                    before[1]
                ),
            }
        };
        Ok([next(0)?, next(1)?, next(2)?])
    }

    fn span(self, slice: usize) -> std::ops::Range<usize> {
        slice * self.rank * self.width..(slice + 1) * self.rank * self.width
    }

    fn product_size(self) -> usize {
        self.product[0].saturating_mul(self.product[1])
    }

    /// Adds `left` times a slice to `result`.
    fn multiply(self, left: &[f32], slice: usize, result: &mut [f32]) {
        for (left, result) in left.chunks_exact(self.rank).zip(result.chunks_exact_mut(self.width)) {
            let rows = self.values[self.span(slice)].chunks_exact(self.width);
            left.iter().zip(rows).for_each(|(&factor, row)| axpy(factor, row, result));
        }
    }

    /// Adds to the core's gradient, and returns the gradient of `left`.
    fn backward(self, left: &[f32], slice: usize, d_result: &[f32], d_core: &mut [f32]) -> Vec<f32> {
        let mut d_left = Vec::with_capacity(left.len());
        for (left, d_result) in left.chunks_exact(self.rank).zip(d_result.chunks_exact(self.width)) {
            let d_rows = d_core[self.span(slice)].chunks_exact_mut(self.width);
            left.iter().zip(d_rows).for_each(|(&factor, d_row)| axpy(factor, d_result, d_row));
            d_left.extend(self.values[self.span(slice)].chunks_exact(self.width).map(|row| dot(row, d_result)));
        }
        d_left
    }
}

impl TTSparseLengthsSum {
    fn check_sizes(&self, cores: &[Core<'_>; 3]) -> Result<()> {
        let factors = cores.map(|core| core.width / core.product[1]);
        let ranks = [cores[0].rank, cores[1].rank, cores[2].rank, 1];
        for (name, given, found) in [
            ("factor_j", &self.factor_j[..], &factors[..]),
            ("ranks", &self.ranks, &ranks),
            ("emb_size", self.emb_size.as_slice(), &cores[2].product[..1]),
        ] {
            ensure!(given.is_empty() || given == found, "{name} is {given:?}, but the cores have {found:?}");
        }
        Ok(())
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        expect_vector(call, 3)?;
        let cores = Core::all(call)?;
        let lengths = Lengths::covering(call, 4, 3)?;
        let counts = cores.map(|core| core.slices);
        ensure!(self.factor_i == counts, "factor_i is {:?}, but the cores have {counts:?} slices", self.factor_i);
        self.check_sizes(&cores)?;
        let ids = Indices::below(call, 3, counts.into_iter().fold(1, usize::saturating_mul))?;
        let partial =
            |core: usize| call.output::<f32>(core + 1, [ids.len(), cores[core].product[0], cores[core].product[1]]);
        let mut products = [partial(0)?, partial(1)?, call.output(0, [lengths.count(), cores[2].product[0]])?];
        products.iter_mut().for_each(|product| product.fill(0.0));
        let digits = call.output::<i64>(3, [ids.len(), 3])?;
        for (item, list) in lengths.owners().enumerate() {
            let mut rest = ids.at(item);
            let mut left = &[1.0][..];
            for (position, (core, product)) in cores.iter().zip(&mut products).enumerate() {
                let row = if position == 2 { list } else { item };
                let result = &mut product[row * core.product_size()..][..core.product_size()];
                core.multiply(left, rest % core.slices, result);
                digits[3 * item + position] = (rest % core.slices) as i64;
                rest /= core.slices;
                left = result;
            }
        }
        Ok(())
    }
}

fn backward(call: &Call<'_>) -> Result<()> {
    let cores = Core::all(call)?;
    let lengths = Lengths::covering(call, 3, 6)?;
    let sizes = cores.map(Core::product_size);
    for (input, rows, size) in [
        (4, lengths.total(), sizes[0]),
        (5, lengths.total(), sizes[1]),
        (6, lengths.total(), 3),
        (7, lengths.count(), sizes[2]),
    ] {
        expect_count(call, input, rows.saturating_mul(size))?;
    }
    let products = [call.input::<f32>(4)?, call.input(5)?];
    let digits = call.integers(6)?;
    let dy = call.input::<f32>(7)?;
    let mut d_cores = (0..3).map(|core| call.output::<f32>(core, call.shape(core)?)).collect::<Result<Vec<_>>>()?;
    d_cores.iter_mut().for_each(|d_core| d_core.fill(0.0));
    for (item, list) in lengths.owners().enumerate() {
        let mut d_result = dy[list * sizes[2]..][..sizes[2]].to_vec();
        for (position, core) in cores.iter().enumerate().rev() {
            let slice = digits[3 * item + position];
            ensure!(
                (0..core.slices as i64).contains(&slice),
                "{:?} holds {slice}, but the core has {} slices",
                call.name(6),
                core.slices
            );
            let left = position
                .checked_sub(1)
                .map_or(&[1.0][..], |before| &products[before][item * sizes[before]..][..sizes[before]]);
            d_result = core.backward(left, slice as usize, &d_result, d_cores[position]);
        }
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<TTSparseLengthsSum>(
        "`SparseLengthsSum` of a table that is a tensor train. The further outputs serve its gradient.",
    )
    .inputs("core0, core1, core2, ids, lengths")
    .outputs("Y, product0, product1, slices")
    .shape(|_, facts| {
        let items = rows_of(facts, 3)?;
        facts.set(0, DType::F32, [rows_of(facts, 4)?, Dim::UNKNOWN])?;
        (1..3).try_for_each(|product| facts.set(product, DType::F32, [items, Dim::UNKNOWN, Dim::UNKNOWN]))?;
        facts.set(3, DType::I64, [items, 3.into()])
    })
    .run(TTSparseLengthsSum::run)
    .gradient_operator(
        &[In(0), In(1), In(2), In(4), Out(1), Out(2), Out(3), OutGrad(0)],
        &[InGrad(0), InGrad(1), InGrad(2)],
    )
    .example(|example| {
        let cores = example.floats(&[2, 1, 2, 2]).floats(&[3, 2, 1, 3]).floats(&[2, 3, 2, 1]);
        let lists = cores.values(&[3], &[11i64, 0, 4]).values(&[3], &[2, 0, 1]).with("factor_i", [2, 3, 2]);
        lists.with("factor_j", [2, 1, 2]).with("ranks", [1, 2, 3, 1]).with("emb_size", 4)
    });
    ops.declare_as::<()>("TTSparseLengthsSumGradient", "The dense gradients of the three cores.")
        .inputs("core0, core1, core2, lengths, product0, product1, slices, dY")
        .outputs("dCore0, dCore1, dCore2")
        .shape_like(&[0, 1, 2])
        .run(|(), call| backward(call));
}
