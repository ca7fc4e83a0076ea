//! Rearranges weights into the order in which the tiles read them.

use std::ops::Range;

use super::{Algorithm, PackedConv, positions};
use crate::matrix::Matrix;
use crate::parallel::{SharedSlice, parallel_for, share, task_count};
use crate::scratch::Scratch;
use crate::weights::{Format, WeightStore};

impl PackedConv {
    /// Packs new weights into the same memory.
    pub fn repack(&mut self, weights: &[f32], scale: Option<&[f32]>) {
        self.filter.check(self.taps(), weights.len());
        assert!(scale.is_none_or(|scale| scale.len() == self.channels().1), "each channel needs one scale");
        assert_eq!(self.format, Format::F32, "narrow weights never change");
        if weights.is_empty() {
            return;
        }
        let mut memory = std::mem::take(&mut self.memory);
        let mut rest: &mut [f32] = memory.values_mut(self.packed_length());
        if let Algorithm::Winograd(side) = self.algorithm {
            self.pack_winograd(side, weights, scale, rest);
            self.memory = memory;
            return;
        }
        for class in positions(self.classes.map(|classes| classes.count())) {
            let counts = std::array::from_fn(|axis| self.classes[axis].taps(class[axis]));
            let mut taps = Scratch::new(counts.iter().product());
            for (tap, index) in taps.iter_mut().zip(positions(counts)) {
                let axes = self.classes.iter().zip(class.into_iter().zip(index));
                *tap = axes.fold(0, |tap, (classes, (class, index))| tap * classes.kernel + classes.tap(class, index));
            }
            let phase;
            (phase, rest) = rest.split_at_mut(taps.len() * self.values_per_tap());
            match self.algorithm {
                Algorithm::Depthwise | Algorithm::Narrow => self.pack_depthwise(weights, scale, &taps, phase),
                _ => self.pack_panels(weights, scale, &taps, phase),
            }
        }
        self.memory = memory;
    }

    /// Moves the packed weights into a model's store, and narrows them where the tile can read that.
    pub(super) fn move_into(&mut self, store: &WeightStore) {
        let (sources, results) = self.group_channels();
        let values = self.panels().floats();
        // The columns of each matrix that the weights consist of, and their common depth.
        let (matrices, depth): (Vec<_>, _) = match self.algorithm {
            Algorithm::Direct if !self.transposed => (vec![results; self.filter.groups], self.taps() * sources),
            Algorithm::Winograd(side @ 2) if !self.transposed => {
                let points = (side + 2).pow(2);
                ((0..self.bands()).flat_map(|band| vec![self.band(band).len(); points]).collect(), sources)
            }
            _ => (Vec::new(), 0),
        };
        let format = if matrices.is_empty() { Format::F32 } else { Format::choose(values, sources, store.precision) };
        let mut memory = store.allocate(format, values.len());
        let bytes = memory.values_mut::<u8>(values.len() * format.size());
        if format == Format::F32 {
            format.encode(values, 0, bytes);
        } else {
            let panels = |&columns: &usize| (0..self.packing.panels(columns)).map(move |panel| (panel, columns));
            let mut start = 0;
            for (panel, columns) in matrices.iter().flat_map(panels) {
                let width = self.packing.padded(self.packing.columns(panel..panel + 1, columns).len());
                let end = start + depth * width;
                format.encode(&values[start..end], width, &mut bytes[start * format.size()..end * format.size()]);
                start = end;
            }
        }
        self.precision = store.precision;
        self.format = format;
        self.memory = memory;
    }

    fn pack_depthwise(&self, weights: &[f32], scale: Option<&[f32]>, taps: &[usize], phase: &mut [f32]) {
        let kernel = self.taps();
        let width = self.group_channels().0;
        let (tap_step, input_step) = self.filter.steps(kernel);
        let rows = taps.iter().flat_map(|tap| (0..width).map(move |mask| (tap, mask)));
        for (row, (tap, mask)) in phase.chunks_exact_mut(self.filter.outputs).zip(rows) {
            for (channel, packed) in row.iter_mut().enumerate() {
                let at = channel * kernel * width + tap * tap_step + (channel ^ mask) % width * input_step;
                *packed = weights[at] * scale.map_or(1.0, |scale| scale[channel]);
            }
        }
    }

    fn pack_panels(&self, weights: &[f32], scale: Option<&[f32]>, taps: &[usize], phase: &mut [f32]) {
        let (sources, results) = self.group_channels();
        let packing = self.packing;
        let depth = taps.len() * sources;
        let group_panels = packing.panels(results);
        let panels = self.filter.groups * group_panels;
        let tasks = task_count(2 * phase.len()).min(panels);
        let phase = SharedSlice::new(phase);
        parallel_for(tasks, |task| {
            for index in share(panels, tasks, task) {
                let group = index / group_panels;
                let panel = index % group_panels;
                let columns = packing.columns(panel..panel + 1, results);
                let start = group * packing.padded(results) + columns.start;
                let width = packing.padded(columns.len());
                // SAFETY: the panels divide the phase between them, and each is packed by one task.
                let panel = unsafe { std::slice::from_raw_parts_mut(phase.at(start * depth), width * depth) };
                let group_weights = &weights[group * sources * results * self.taps()..];
                self.fill_panel(group_weights, scale.map(|scale| &scale[group * results..]), taps, columns, panel);
            }
        });
    }

    /// Fills one panel from the weights and the scales of its group.
    pub(super) fn fill_panel(
        &self,
        weights: &[f32],
        scale: Option<&[f32]>,
        taps: &[usize],
        columns: Range<usize>,
        panel: &mut [f32],
    ) {
        self.gather(weights, taps, columns.clone(), panel);
        if let Some(scale) = scale {
            for row in panel.chunks_exact_mut(self.packing.padded(columns.len())) {
                row.iter_mut().zip(&scale[columns.clone()]).for_each(|(weight, scale)| *weight *= scale);
            }
        }
    }

    /// The columns that pad the panel are left alone.
    fn gather(&self, weights: &[f32], taps: &[usize], columns: Range<usize>, panel: &mut [f32]) {
        let sources = self.group_channels().0;
        let width = self.packing.padded(columns.len());
        let (tap_step, input_step) = self.filter.steps(self.taps());
        let output_step = self.taps() * self.filter.inputs / self.filter.groups;
        if self.transposed {
            for (rows, tap) in panel.chunks_exact_mut(sources * width).zip(taps) {
                for (source, row) in rows.chunks_exact_mut(width).enumerate() {
                    let values = &weights[source * output_step + tap * tap_step + columns.start * input_step..];
                    for (column, packed) in row[..columns.len()].iter_mut().enumerate() {
                        *packed = values[column * input_step];
                    }
                }
            }
            return;
        }
        let matrix = Matrix::new(&weights[columns.start * output_step..], columns.len(), output_step).transposed();
        if input_step == 1 {
            return matrix.copy_to(panel, width);
        }
        // Transposing first leaves whole rows to be put in order, and not single values.
        let mut rows = Scratch::new(output_step * columns.len());
        matrix.copy_to(&mut rows, columns.len());
        for (target, tap) in panel.chunks_exact_mut(sources * width).zip(taps) {
            let rows =
                Matrix::strided(&rows[tap * columns.len()..], sources, columns.len(), input_step * columns.len());
            rows.copy_to(target, width);
        }
    }
}
