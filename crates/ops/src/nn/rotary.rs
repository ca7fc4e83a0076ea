//! Rotary position embedding, as ONNX defines it.

use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Extents};

use crate::support::compose::{self, Val};
use crate::support::heads::head_dims;
use crate::support::roles::DeclareRoles;

#[derive(Arguments)]
struct RotaryEmbedding {
    /// Needed for an input whose heads lie side by side on the last of three axes.
    num_heads: Option<usize>,
    /// How many of a head's values are rotated. Zero means all.
    #[default(0)]
    rotary_embedding_dim: usize,
    /// Whether neighbours make a pair. Otherwise each value of the first half pairs with one of the second.
    #[default(false)]
    interleaved: bool,
}

impl RotaryEmbedding {
    /// For each token of each sequence, its row in the tables. `None` if the inputs need broadcasting.
    fn table_rows(call: &Call<'_>, batch: usize, tokens: usize) -> Result<Option<Vec<usize>>> {
        let table = call.shape(1)?;
        if table != call.shape(2)? {
            return Ok(None);
        }
        if call.input_count() == 3 {
            let has_row_per_token = table.len() == 3 && table[..2] == [batch, tokens];
            return Ok(has_row_per_token.then(|| (0..batch * tokens).collect()));
        }
        let (&[length, _], true) = (table, call.shape(3)? == [batch, tokens]) else { return Ok(None) };
        let row = |&position: &i64| {
            let row = if position < 0 { position + length as i64 } else { position };
            ensure!((0..length as i64).contains(&row), "a position is {position}, but the tables have {length} rows");
            Ok(row as usize)
        };
        call.integers(3)?.iter().map(row).collect::<Result<_>>().map(Some)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        if call.dtype(0)? != DType::F32 {
            return compose::run(Self::decompose, self, call);
        }
        let x = call.input::<f32>(0)?;
        let [batch, heads, tokens, width] =
            head_dims(call.dims(0)?, self.num_heads)?.map(|size| size.known().unwrap_or(0));
        let Some(rows) = Self::table_rows(call, batch, tokens)? else {
            return compose::run(Self::decompose, self, call);
        };
        let cosines = call.input::<f32>(1)?;
        let sines = call.input::<f32>(2)?;
        let rotated = if self.rotary_embedding_dim == 0 { width } else { self.rotary_embedding_dim };
        let pairs = rotated / 2;
        let row_length = cosines.shape[cosines.shape.len() - 1];
        ensure!(
            rotated % 2 == 0 && rotated <= width && pairs <= row_length,
            "{rotated} values cannot be rotated in heads of {width} with {row_length} angles for each position"
        );
        let (step, partner) = if self.interleaved { (2, 1) } else { (1, pairs) };
        parallel_chunks_mut(call.output::<f32>(0, x.shape)?, width, 2 * width, |indices, y| {
            for (index, y) in indices.zip(y.chunks_mut(width)) {
                let token = if x.shape.len() == 3 { index / heads % tokens } else { index % tokens };
                let row = rows[index / (heads * tokens) * tokens + token] * row_length;
                let x = &x[index * width..][..width];
                y[rotated..].copy_from_slice(&x[rotated..]);
                for (pair, (cos, sin)) in cosines[row..][..pairs].iter().zip(&sines[row..]).enumerate() {
                    let first = pair * step;
                    let second = pair * step + partner;
                    y[first] = x[first] * cos - x[second] * sin;
                    y[second] = x[first] * sin + x[second] * cos;
                }
            }
        });
        Ok(())
    }

    fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let x = inputs[0].split_heads(self.num_heads)?;
        let builder = x.builder;
        let width = match self.rotary_embedding_dim {
            0 => x.size(3),
            width => builder.integer(width as i64),
        };
        let zero = builder.integer(0);
        let half = width / builder.integer(2);
        let [cos, sin] = [inputs[1], inputs[2]].map(|table| {
            let rows = inputs.get(3).map_or(table, |&positions| table.gather(0, positions));
            rows.between(2, zero, half).unsqueeze(&[1])
        });
        let part = x.between(3, zero, width);
        let rotate = |a: Val<'b>, b: Val<'b>| [a * cos - b * sin, a * sin + b * cos];
        let rotated = if self.interleaved {
            let halves = rotate(part.slice(3, 0, i64::MAX, 2), part.slice(3, 1, i64::MAX, 2));
            Val::concat(&halves.map(|half| half.unsqueeze(&[4])), 4).reshape(&[0, 0, 0, -1])
        } else {
            Val::concat(&rotate(part.between(3, zero, half), part.between(3, half, width)), 3)
        };
        let whole = Val::concat(&[rotated, x.between(3, width, x.size(3))], 3);
        Ok(vec![whole.join_heads_like(inputs[0])?])
    }

    /// The inputs of ONNX's node, which broadcasts nothing and takes no more angles than it uses.
    fn node_inputs<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let x = inputs[0];
        let tokens = Val::list(&[x.size(0), x.size(-2)]);
        let by_heads = x.split_heads(self.num_heads)?;
        let declared_width = head_dims(x.fact().known_dims()?, self.num_heads)?[3].known();
        let (width, declared_width) = match self.rotary_embedding_dim {
            0 => (by_heads.size(3), declared_width),
            width => (x.builder.integer(width as i64), Some(width)),
        };
        let mut operands = vec![x];
        for mut table in [inputs[1], inputs[2]] {
            if declared_width.is_none_or(|width| table.declared_size(-1) != Some(width / 2)) {
                table = table.between(-1, width.like(0), width / width.like(2));
            }
            if inputs.len() == 3 {
                table = table.combine("onnx::Expand", Val::list(&[tokens, x.builder.integer(1)]));
            }
            operands.push(table);
        }
        operands.extend(inputs.get(3).map(|positions| positions.cast(DType::I64).combine("onnx::Expand", tokens)));
        Ok(operands)
    }

    fn onnx_node(&self, form: &Form<'_>) -> Result<()> {
        if form.dtype(0)? == DType::F64 {
            return compose::lower(Self::decompose, self, form);
        }
        let node = form
            .node("RotaryEmbedding", compose::lower_values(Self::node_inputs, self, form, form.input_count())?)
            .with("rotary_embedding_dim", self.rotary_embedding_dim)
            .with("interleaved", self.interleaved);
        form.set(0, if form.dims(0)?.len() == 3 { node.with("num_heads", self.num_heads.unwrap_or(0)) } else { node })
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<RotaryEmbedding>(
        "onnx::RotaryEmbedding",
        "Rotates pairs of each head's values by the angles of their token's position. Without `positions`, the \
         tables have a row for each token.",
    )
    .inputs("X, cosines, sines, positions?")
    .run(RotaryEmbedding::run)
    .shape(|op, facts| {
        facts.set_like(0, 0)?;
        head_dims(facts.dims(0)?, op.num_heads).map(drop)
    })
    .flops(|_, facts| Ok(Dim::from(3) * facts.dims(0)?.volume()))
    .decomposition(RotaryEmbedding::decompose)
    .onnx_since(23, RotaryEmbedding::onnx_node)
    .example(|e| e.floats(&[2, 2, 3, 4]).floats(&[5, 2]).floats(&[5, 2]).values(&[2, 3], &[0i64, 1, 2, 4, 3, 1]))
    .example(|e| {
        let e = e.floats(&[2, 3, 12]).floats(&[2, 3, 2]).floats(&[2, 3, 2]);
        e.with("num_heads", 2).with("rotary_embedding_dim", 4).with("interleaved", 1)
    });
}
