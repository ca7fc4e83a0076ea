//! Keeping some of what passes through a net: the last rows, or a fair sample of rows or of tensors.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use demitasse_runtime::{Arguments, Call, Object, Registry, Result, Value, ensure};
use demitasse_tensor::{DType, Tensor, by_size};
use parking_lot::Mutex;
use rand::Rng;

use super::append_rows;
use crate::optimizer::update::state;
use crate::state::dictionary::Map;
use crate::support::inputs::expect_count;
use crate::support::rows::{join, row_count, with_rows};

#[derive(Arguments)]
struct Collect {
    num_to_collect: usize,
    #[state]
    runs: AtomicUsize,
}

/// Takes an output that starts as an input, or as none of `data`'s rows if that is empty.
fn buffer<'a>(call: &Call<'a>, input: usize, output: usize, data: &Tensor) -> Result<&'a mut Tensor> {
    let none = data.narrow(0, 0, 0)?;
    if !call.is_in_place(input) && matches!(call.value(input)?, Value::Empty) {
        let buffer = call.output_value(output)?.make_tensor();
        buffer.copy_from(&none)?;
        return Ok(buffer);
    }
    let buffer = call.update_tensor(input, output)?;
    append_rows(buffer, &none)?;
    Ok(buffer)
}

/// Copies a row of `data` over one of `buffer`, or to its end.
fn put_row(buffer: &mut Tensor, slot: usize, data: &Tensor, row: usize) -> Result<()> {
    let rows = row_count(buffer)?;
    let width = data.shape()[1..].iter().product::<usize>();
    ensure!(slot <= rows, "the next row is {slot}, but {rows} have been collected");
    if slot == rows {
        return append_rows(buffer, &data.narrow(0, row, 1)?);
    }
    by_size!(data.dtype(), T => buffer.bits_mut::<T>()?[slot * width..][..width].clone_from_slice(&data.bits()?[row * width..][..width]));
    Ok(())
}

impl Collect {
    fn capacity(&self) -> Result<usize> {
        ensure!(self.num_to_collect > 0, "num_to_collect is 0, but must be positive");
        Ok(self.num_to_collect)
    }

    /// Draws the slot of the next item, or `None` to drop it, so that every item is kept with the same chance.
    fn draw(&self, seen: usize, random: &mut impl Rng) -> Result<Option<usize>> {
        let slot = if seen < self.capacity()? { seen } else { random.random_range(0..=seen) };
        Ok((slot < self.num_to_collect).then_some(slot))
    }

    fn last_rows(&self, call: &Call<'_>) -> Result<()> {
        let data = call.tensor(2)?;
        let capacity = self.capacity()?;
        let rows = row_count(data)?;
        let buffer = buffer(call, 0, 0, data)?;
        let next = &mut state::<i32>(call, 1, 1, 1)?[0];
        let start = if row_count(buffer)? == 0 { 0 } else { *next };
        ensure!(
            usize::try_from(start).is_ok_and(|start| start < capacity),
            "{:?} is {start}, but must lie below {capacity}",
            call.name(1)
        );
        // A batch that fills the whole window leaves its last rows there in their order.
        let skipped = rows.saturating_sub(capacity);
        let start = if skipped > 0 { 0 } else { start as usize };
        (skipped..rows).try_for_each(|row| put_row(buffer, (start + row - skipped) % capacity, data, row))?;
        *next = ((start + rows - skipped) % capacity) as i32;
        if call.output_count() == 3 {
            let visited = &mut state::<i64>(call, 4, 2, 1)?[0];
            *visited = visited.saturating_add(rows as i64);
        }
        Ok(())
    }

    fn sample_rows(&self, call: &Call<'_>) -> Result<()> {
        let data = call.tensor(2)?;
        let mut random = call.random();
        let rows = row_count(data)?;
        let buffer = buffer(call, 0, 0, data)?;
        let visited = &mut state::<i64>(call, 1, 1, 1)?[0];
        ensure!(*visited >= 0, "{:?} is {visited}, but cannot be negative", call.name(1));
        if call.input_count() == 4 {
            for row in 0..rows {
                self.draw(*visited as usize, &mut random)?.map_or(Ok(()), |slot| put_row(buffer, slot, data, row))?;
                *visited += 1;
            }
            return Ok(());
        }
        expect_count(call, 4, rows)?;
        let ids = call.tensor(4)?.cast(DType::I64)?.reshaped(&[rows])?;
        let map = call.object::<Map>(5)?;
        let owners = self::buffer(call, 6, 3, &ids)?;
        let slots = &mut *map.entries.lock();
        let mut seen = HashSet::new();
        for (row, &id) in ids.as_slice::<i64>()?.iter().enumerate() {
            if slots.contains_key(&id) || !seen.insert(id) {
                continue;
            }
            if let Some(slot) = self.draw(*visited as usize, &mut random)? {
                if let Some(evicted) =
                    owners.as_slice::<i64>()?.get(slot).filter(|old| slots.get(old) == Some(&(slot as i64)))
                {
                    slots.remove(evicted);
                }
                put_row(buffer, slot, data, row).and_then(|()| put_row(owners, slot, &ids, row))?;
                slots.insert(id, slot as i64);
            }
            *visited += 1;
        }
        call.pass_on(5, 2)
    }

    fn sample_tensors(&self, call: &Call<'_>) -> Result<()> {
        let count = call.output_count();
        ensure!(
            call.input_count() == 2 * count,
            "there are {} inputs, but {count} outputs need {}",
            call.input_count(),
            2 * count
        );
        let slot = self.draw(self.runs.fetch_add(1, Relaxed), &mut call.random())?;
        for column in 0..count {
            let vector = call.object::<TensorVector>(column)?;
            let tensors = &mut *vector.0.lock();
            match slot.map(|slot| tensors.get_mut(slot)) {
                Some(Some(old)) => *old = call.tensor(count + column)?.deep_copy()?,
                Some(None) => tensors.push(call.tensor(count + column)?.deep_copy()?),
                None => {}
            }
            call.pass_on(column, column)?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct TensorVector(Mutex<Vec<Tensor>>);

impl Object for TensorVector {
    fn description(&self) -> &'static str {
        "a list of tensors"
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Collect>("LastNWindowCollector", "Keeps the last `num_to_collect` rows in a ring.")
        .inputs("buffer, next, data, mutex?, visited?")
        .outputs("buffer, next, visited?")
        .updates(&[(0, 0), (1, 1), (4, 2)])
        .impure()
        .no_gradient()
        .shape(|op, facts| {
            facts.set(0, facts.dtype(2)?, with_rows(facts.dims(2)?, op.num_to_collect)?)?;
            facts.set_like(1, 1)
        })
        .run(Collect::last_rows);

    ops.declare_as::<Collect>(
        "ReservoirSampling",
        "Keeps a fair sample of `num_to_collect` rows, each id at most once if there are ids.",
    )
    .inputs("buffer, visited, data, mutex, ids?, slots_of_ids?, ids_of_slots?")
    .outputs("buffer, visited, slots_of_ids?, ids_of_slots?")
    .updates(&[(0, 0), (1, 1), (6, 3)])
    .impure()
    .no_gradient()
    .run(Collect::sample_rows);

    ops.declare_as::<()>("CreateTensorVector", "An empty list of tensors.")
        .inputs("")
        .outputs("list")
        .impure()
        .run(|(), call| call.output_object(0, TensorVector::default()));
    ops.declare_as::<Collect>(
        "CollectTensor",
        "Keeps the tensors of a fair sample of `num_to_collect` runs, each in its list.",
    )
    .inputs("lists..., tensors...")
    .outputs("lists...")
    .impure()
    .no_gradient()
    .run(Collect::sample_tensors);
    ops.declare_as::<()>("TensorVectorSize", "The number of tensors in a list.")
        .inputs("list")
        .impure()
        .run(|(), call| call.output_scalar(0, call.object::<TensorVector>(0)?.0.lock().len() as i32));
    ops.declare_as::<()>("ConcatTensorVector", "Joins the tensors of a list along their first axis.")
        .inputs("list")
        .impure()
        .run(|(), call| {
            *call.output_value(0)? = join(&call.object::<TensorVector>(0)?.0.lock())?.into();
            Ok(())
        });
}
