//! The product of each row with matrices that it chooses, as in a mixture of experts.

use demitasse_kernels::{Epilogue, Matrix, Scratch, matmul};
use demitasse_runtime::{Arguments, Call, Registry, Result, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::support::compose::{self, Val};
use crate::support::imported::declare_onnx;
use crate::support::indices::Indices;
use crate::support::roles::DeclareRoles;

#[derive(Arguments)]
struct GroupedMatMul {
    /// Whether each matrix is stored with a row for each column of the result.
    #[default(false)]
    trans_b: bool,
}

impl GroupedMatMul {
    fn output_dims(&self, x: &[Dim], weights: &[Dim], groups: &[Dim]) -> Result<Dims> {
        if let (&[rows, depth], &[_, a, b], &[chosen_rows, choices]) = (x, weights, groups) {
            let (wanted, columns) = if self.trans_b { (b, a) } else { (a, b) };
            if depth.may_equal(wanted) && rows.may_equal(chosen_rows) {
                return Ok(Dims::from_slice(&[rows, choices, columns]));
            }
        }
        fail!("the rows are {x:?}, the matrices {weights:?} and the groups {groups:?}, which do not fit each other")
    }

    /// Gathers the rows that chose a matrix, so that each matrix is read once.
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let dims = self.output_dims(call.dims(0)?, call.dims(1)?, call.dims(2)?)?;
        if call.dtype(0)? != DType::F32 {
            return compose::run(Self::decompose, self, call);
        }
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let groups = Indices::below(call, 2, weights.shape[0])?;
        let y = call.output::<f32>(0, &dims)?;
        let depth = x.shape[1];
        if y.is_empty() || depth == 0 {
            y.fill(0.0);
            return Ok(());
        }
        let choices = call.shape(2)?[1];
        let columns = y.len() / groups.len();
        let mut results = Vec::from_iter(0..groups.len());
        results.sort_by_key(|&result| groups.at(result));
        for members in results.chunk_by(|&a, &b| groups.at(a) == groups.at(b)) {
            let mut rows = Scratch::<f32>::new(members.len() * depth);
            for (row, member) in rows.chunks_mut(depth).zip(members) {
                row.copy_from_slice(&x[member / choices * depth..][..depth]);
            }
            let stored = &weights[groups.at(members[0]) * depth * columns..];
            let matrix = Matrix::new(stored, weights.shape[1], weights.shape[2]).transposed_if(self.trans_b);
            let mut products = Scratch::<f32>::new(members.len() * columns);
            matmul(Matrix::new(&rows, members.len(), depth), matrix, &mut products, columns, &Epilogue::default());
            for (product, member) in products.chunks(columns).zip(members) {
                y[member * columns..][..columns].copy_from_slice(product);
            }
        }
        Ok(())
    }

    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let weights = if self.trans_b { inputs[1].transpose(&[0, 2, 1]) } else { inputs[1] };
        let products = inputs[0].unsqueeze(&[1, 2]).matmul(weights.gather(0, inputs[2]));
        Ok(vec![products.gather(2, weights.builder.integer(0))])
    }
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<GroupedMatMul>(ops, "GroupedMatMul", "X, weights, groups")
        .weights(&[1])
        .shape(|op, facts| {
            facts.set(0, facts.dtype(0)?, op.output_dims(facts.dims(0)?, facts.dims(1)?, facts.dims(2)?)?)
        })
        .flops(|_, facts| Ok(Dim::from(2) * facts.dims(0)?[1] * facts.output_dims(0)?.volume()))
        .run(GroupedMatMul::run)
        .decomposition(GroupedMatMul::decompose)
        .onnx_since(29, |op, form| form.set(0, form.node("GroupedMatMul", form.inputs()).with("transB", op.trans_b)))
        .example(|e| e.floats(&[3, 4]).floats(&[3, 4, 2]).values(&[3, 2], &[2i64, 0, 0, 1, 2, 2]))
        .example(|e| e.floats(&[2, 4]).floats(&[3, 5, 4]).values(&[2, 1], &[1, 1]).with("trans_b", true));
}
