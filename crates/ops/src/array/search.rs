//! Looking values up in lists.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use demitasse_proto::Argument;
use demitasse_runtime::{Arguments, Call, Registry, Result};
use demitasse_tensor::{Bool, DType, Number};

#[derive(Arguments)]
struct Find {
    #[default(-1)]
    missing_value: i64,
}

impl Find {
    fn run<T: Number + Eq + Hash>(&self, call: &Call<'_>) -> Result<()> {
        let places: HashMap<_, _> = call.input::<T>(0)?.data.iter().zip(0..).collect();
        let wanted = call.input::<T>(1)?;
        let found = wanted.iter().map(|value| places.get(value).copied().unwrap_or(self.missing_value));
        call.output::<T>(0, wanted.shape)?.iter_mut().zip(found).for_each(|(y, place)| *y = T::from_i64(place));
        Ok(())
    }
}

#[derive(Arguments)]
struct IsMemberOf {
    value: Option<Argument>,
}

impl IsMemberOf {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        fn mark<T: Eq + Hash>(members: HashSet<&T>, x: &[T], y: &mut [Bool]) {
            y.iter_mut().zip(x).for_each(|(y, x)| *y = members.contains(x).into());
        }
        let x = call.tensor(0)?;
        let y = call.output(0, call.shape(0)?)?;
        let members = || self.value.iter();
        match x.dtype() {
            DType::String => {
                mark(members().flat_map(|list| list.strings.iter().chain(&list.s)).collect(), x.as_slice()?, y)
            }
            dtype if dtype.is_float() => {
                return Err(call.wrong_dtype(0, &[DType::I32, DType::I64, DType::Bool, DType::String]));
            }
            _ => mark(
                members().flat_map(|list| list.ints.iter().chain(&list.i)).collect(),
                x.cast(DType::I64)?.as_slice()?,
                y,
            ),
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Find>("The last position of each wanted value in a list, or `missing_value`.")
        .inputs("list, wanted")
        .run(|op, call| by_dtype!(call, 0, [i32, i64], T => op.run::<T>(call)))
        .shape_like(&[1])
        .no_gradient()
        .example(|e| e.values(&[3], &[4, 7, 4]).values(&[2], &[4, 5]));

    ops.declare::<IsMemberOf>("Where the value is one of those in the argument `value`.")
        .run(IsMemberOf::run)
        .shape(|_, facts| facts.set(0, DType::Bool, facts.dims(0)?))
        .no_gradient()
        .example(|e| e.values(&[3], &[4, 7, 4]).with("value", [7, 9]));
}
