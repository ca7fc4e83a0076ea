//! Batches of images and labels from a database.

use demitasse_formats::Picture;
use demitasse_kernels::parallel_chunks_mut;
use demitasse_proto::{CaffeDatum, Message, TensorProto, TensorProtos};
use demitasse_runtime::{Arguments, Error, Registry, Result, WorkspaceCall, ensure, fail, saved};
use demitasse_tensor::{DType, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::augment::Augmentation;
use super::reader::{Record, Records};
use super::{feed_all, file_error};
use crate::support::rows::stack;

/// The values of `label_type`.
const SINGLE: usize = 0;
const SPARSE: usize = 1;
const DENSE: usize = 2;
const WEIGHTED_SPARSE: usize = 3;
const SINGLE_WEIGHTED: usize = 4;
const EMBEDDING: usize = 5;

#[derive(Arguments)]
struct ImageInput {
    batch_size: usize,
    #[flatten]
    records: Records,
    #[flatten]
    augmentation: Augmentation,
    #[default(false)]
    use_caffe_datum: bool,
    #[default(0)]
    label_type: usize,
    #[default(0)]
    num_labels: usize,
    /// Whether the output has its channels first.
    #[default(false)]
    use_gpu_transform: bool,
    #[default(DType::F32)]
    output_type: DType,
    #[default(-1)]
    bounding_ymin: i64,
    #[default(-1)]
    bounding_xmin: i64,
    #[default(-1)]
    bounding_height: i64,
    #[default(-1)]
    bounding_width: i64,
}

/// A picture from uint8 `[height, width, channels]`, with blue first.
fn from_raw(pixels: &Tensor) -> Result<Picture> {
    let shape = pixels.shape();
    let mut pixels = pixels.contiguous()?;
    if let [height, width] = *shape {
        pixels.reshape(&[height, width, 1])?;
    } else if let ([_, _, 3], DType::U8) = (shape, pixels.dtype()) {
        pixels.as_mut_slice::<u8>()?.chunks_exact_mut(3).for_each(<[u8]>::reverse);
    }
    let is_image = !pixels.is_empty() && matches!(pixels.shape(), [_, _, 1 | 3]);
    let picture = if is_image { Picture::from_pixels(&pixels) } else { None };
    picture.ok_or_else(|| {
        Error::new(format!("the image is {pixels}, but a file's bytes or uint8 [H, W, 1 or 3] is wanted"))
    })
}

fn decode(bytes: &[u8]) -> Result<Picture> {
    Picture::decode(bytes, "the image".as_ref()).map_err(file_error)
}

/// The values as a vector: writers of such databases seldom state a shape.
fn values(proto: &TensorProto) -> Result<Tensor> {
    let TensorProto { float_data, int32_data, int64_data, double_data, .. } = proto;
    let count = float_data.len() + int32_data.len() + int64_data.len() + double_data.len();
    let count = proto.byte_data.as_ref().map_or(count, Vec::len);
    saved::tensor_from_proto(&TensorProto { dims: vec![count as i64], ..proto.clone() })
}

impl ImageInput {
    /// The picture, and the tensors that follow it.
    fn parse(&self, bytes: &[u8]) -> Result<(Picture, Vec<Tensor>)> {
        if self.use_caffe_datum {
            let datum = CaffeDatum::decode(bytes)?;
            let shape = [datum.channels, datum.height, datum.width].map(|size| size.unwrap_or(0).max(0) as usize);
            let data = datum.data.unwrap_or_default();
            let picture = match datum.encoded {
                Some(true) => decode(&data)?,
                _ => from_raw(&Tensor::from_slice(&shape, &data)?.permute(&[1, 2, 0])?)?,
            };
            return Ok((picture, vec![Tensor::vector(&[datum.label.unwrap_or(0)])]));
        }
        let protos = TensorProtos::decode(bytes)?.protos;
        let Some((image, rest)) = protos.split_first() else { fail!("it holds no tensors") };
        let picture = match &image.string_data[..] {
            [file] => decode(file)?,
            _ => from_raw(&saved::tensor_from_proto(image)?)?,
        };
        Ok((picture, rest.iter().map(values).collect::<Result<_>>()?))
    }

    fn label(&self, given: &[Tensor]) -> Result<Tensor> {
        let labels = &given[0];
        let count = self.num_labels;
        match self.label_type {
            SINGLE | SINGLE_WEIGHTED => Ok(labels.reshaped(&[])?),
            DENSE | EMBEDDING => Ok(labels.reshaped(&[count])?),
            SPARSE | WEIGHTED_SPARSE => {
                let weights = given.get(1).map_or(Ok(vec![1.0; labels.len()]), Tensor::to_f64s)?;
                ensure!(
                    weights.len() == labels.len(),
                    "there are {} weights for {} labels",
                    weights.len(),
                    labels.len()
                );
                let mut dense = Tensor::zeros(DType::F64, &[count])?;
                for (label, weight) in labels.to_f64s()?.into_iter().zip(weights) {
                    ensure!((0.0..count as f64).contains(&label), "a label is {label}, but num_labels is {count}");
                    dense.as_mut_slice()?[label as usize] = weight;
                }
                Ok(dense.cast(given.get(1).unwrap_or(labels).dtype())?)
            }
            other => fail!("label_type is {other}, but must be 0 to 5"),
        }
    }

    /// One example of each output.
    fn example(&self, bytes: &[u8], outputs: usize, seed: u64) -> Result<Vec<Tensor>> {
        let (mut picture, rest) = self.parse(bytes)?;
        let labels = 1 + usize::from(self.label_type == WEIGHTED_SPARSE);
        let wanted = labels + outputs - 2;
        ensure!(rest.len() >= wanted, "{} tensors follow the image, but {wanted} are wanted", rest.len());
        let bounds = match &rest[wanted..] {
            [bounds] if bounds.len() == 4 => bounds.cast(DType::I64)?.to_vec()?,
            _ => vec![self.bounding_ymin, self.bounding_xmin, self.bounding_height, self.bounding_width],
        };
        // As in Caffe2, a box that does not lie within the image stands for all of it.
        if let [Ok(top), Ok(left), Ok(height @ 1..), Ok(width @ 1..)] = [0, 1, 2, 3].map(|at| u32::try_from(bounds[at]))
        {
            picture = picture.region([left, top], [width, height]).unwrap_or(picture);
        }
        let pixels = self.augmentation.apply(picture, &mut SmallRng::seed_from_u64(seed))?;
        let image = Tensor::from_slice(&self.augmentation.shape(), &pixels)?;
        let image = if self.use_gpu_transform { image.permute(&[2, 0, 1])?.cast(self.output_type)? } else { image };
        Ok([image, self.label(&rest[..labels])?].into_iter().chain(rest[labels..wanted].iter().cloned()).collect())
    }

    fn run(&self, call: &WorkspaceCall<'_>) -> Result<()> {
        const DECODING_COST: usize = 1 << 20;
        ensure!(self.batch_size > 0, "batch_size is 0, but must be positive");
        let records = self.records.take(call, self.batch_size)?;
        let outputs = call.outputs.len();
        let first_seed: u64 = call.random().random();
        let mut examples: Vec<_> = records.iter().map(|_| Ok(Vec::new())).collect();
        parallel_chunks_mut(&mut examples, 1, DECODING_COST, |range, examples| {
            for (position, example) in range.zip(examples) {
                let Record { place, value } = &records[position];
                let seed = first_seed.wrapping_add(position as u64);
                *example = self.example(value, outputs, seed).map_err(|error| error.within(place));
            }
        });
        let examples = examples.into_iter().collect::<Result<Vec<_>>>()?;
        let batch = |output: usize| stack(&examples.iter().map(|example| example[output].clone()).collect::<Vec<_>>());
        feed_all(call.outputs, (0..outputs).map(batch).collect::<Result<Vec<_>>>()?)
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<ImageInput>(
        "The next batch of images, decoded, scaled, cropped and normalised, as NHWC with blue first.",
    )
    .inputs("reader?")
    .outputs("images, labels, more?...")
    .needs_trust()
    .no_gradient()
    .run_in_workspace(ImageInput::run);
}
